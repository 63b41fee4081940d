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

function keepInTab(name, value) {
  try { sessionStorage.setItem(location.pathname + name, JSON.stringify(value)); } catch {}
}

function keptInTab(name) {
  try { return JSON.parse(sessionStorage.getItem(location.pathname + name)); } catch { return null; }
}

// Each load of the page writes a copy of its own, so that no two tabs share one, not even a duplicated tab. It starts
// from the tab's last copy, or in a new tab from the newest. Copies that no open tab holds are dropped, but for a few.
const KEPT_CHATS = 20, ownKey = `${location.pathname} ${Date.now()} ${Math.random()}`;
const saveChat = (chat) => stored("readwrite", (chats) => chats.put(chat, ownKey)).then(() => keepInTab("chat", ownKey));

async function loadChat() {
  navigator.locks?.request(ownKey, () => new Promise(() => {}));
  const keys = (await stored("readonly", (chats) => chats.getAllKeys()) ?? []).filter((key) => key.split(" ")[0] === location.pathname);
  const last = keptInTab("chat"), chat = await stored("readonly", (chats) => chats.get(last ?? keys.at(-1) ?? ""));
  const held = (await navigator.locks?.query())?.held.map(({name}) => name) ?? [];
  await saveChat(chat ?? {});
  const spent = [...keys.slice(0, -KEPT_CHATS), ...navigator.locks && last ? [last] : []].filter((key) => !held.includes(key));
  for (const key of spent) stored("readwrite", (chats) => chats.delete(key));
  return chat;
}
