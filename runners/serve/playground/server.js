// Talks to the server. Each failure becomes an Error whose message a person can act on.

async function call(path, key, options = {}) {
  const headers = {"Content-Type": "application/json"};
  if (/[^ -~]/.test(key)) throw Object.assign(new Error("That key was refused."), {status: 401});
  if (key) headers.Authorization = "Bearer " + key;
  const response = await fetch(path, {...options, headers}).catch((error) => {
    throw error.name === "AbortError" ? error : new Error("The server cannot be reached. Is it running?");
  });
  if (response.ok) return response;
  const {error} = await response.json().catch(() => ({}));
  const refused = key ? "That key was refused." : "This server needs its API key.";
  const message = response.status === 401 ? refused : error?.message ?? `The server answered ${response.status}.`;
  throw Object.assign(new Error(message), {status: response.status, code: error?.code});
}

async function* events(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let rest = "";;) {
    const {value, done} = await reader.read().catch((error) => {
      if (error.name === "AbortError") throw error;
      return {done: true};
    });
    if (done) throw new Error("The connection to the server was lost before the answer ended.");
    const whole = (rest + value).split("\n\n");
    rest = whole.pop();
    for (const data of whole.map((event) => event.slice("data: ".length))) {
      if (data === "[DONE]") return;
      const chunk = JSON.parse(data);
      if (chunk.error) throw new Error(chunk.error.message);
      yield chunk;
    }
  }
}

// The key stays out of the command. The body goes through stdin, since images outgrow a command line.
function asCurl(body, hasKey) {
  const key = hasKey ? ' -H "Authorization: Bearer $VLM_API_KEY"' : "";
  const url = new URL("v1/chat/completions", location.href).href.replaceAll("'", "%27");
  return `curl '${url}' -H 'Content-Type: application/json'${key} --data-binary @- <<'JSON'\n${JSON.stringify(body)}\nJSON\n`;
}
