// Keeps the chat in this browser, for a reload. Photos outgrow localStorage, and IndexedDB holds them.

const database = new Promise((resolve, reject) => {
  const request = indexedDB.open("vlm-playground");
  request.onupgradeneeded = () => request.result.createObjectStore("chats");
  request.onsuccess = () => resolve(request.result);
  request.onerror = () => reject(request.error);
});

// Where the browser allows no storage, the chat lasts as long as the page.
function stored(mode, act) {
  return database.then((open) => new Promise((resolve) => {
    const transaction = open.transaction("chats", mode), request = act(transaction.objectStore("chats"));
    transaction.oncomplete = transaction.onabort = () => resolve(request.result);
  })).catch(() => undefined);
}

const loadChat = () => stored("readonly", (chats) => chats.get(location.pathname));
const saveChat = (chat) => stored("readwrite", (chats) => chats.put(chat, location.pathname));
