// The chat itself. A turn is {typed, text, files, answer, thought, figures, drawn}, and a file is {name, url}.

const $ = (id) => document.getElementById(id);
const SETTINGS = ["system", "schema", "detail", "temperature", "max-tokens", "prompt"];
let turns = [], attached = [], running = null, pending = null, lastBody = null, chosenModel = "", isLeaving = false;

// Text only ever enters the page as textContent.
function element(tag, properties, parent) {
  return parent.appendChild(Object.assign(document.createElement(tag), properties));
}

function showError(error) {
  const isFull = error?.code === "context_length_exceeded" && turns.length;
  const advice = attached.length ? "Remove a file, lower the detail, or start a new chat." : "Shorten it, or start a new chat.";
  $("error").textContent = isFull ? `This message does not fit in the model's context after the chat so far. ${advice}` : error?.message ?? "";
  $("error").hidden = !error;
  if (error?.status === 401) $("key-label").hidden = false;
}

// What was typed goes to the tab's own storage, which is quick enough for each key and for the moment of a reload.
function saveTyping() {
  const settings = Object.fromEntries(SETTINGS.map((id) => [id, $(id).value]));
  const inUse = [$("system").value.trim() && "a system prompt", $("schema").value.trim() && "a schema"].filter(Boolean);
  $("in-use").textContent = inUse.length ? `(using ${inUse.join(" and ")})` : "";
  keepInTab("typing", {settings, model: chosenModel, answer: pending && {answer: pending.answer, thought: pending.thought}});
  return settings;
}

function save() {
  return saveChat({turns, attached, pending, settings: saveTyping(), model: chosenModel});
}

async function findModels() {
  try {
    const {data} = await (await call("v1/models", $("key").value)).json();
    $("model").replaceChildren(...data.map(({id}) => new Option(id, id, false, id === chosenModel)));
    showError(null);
  } catch (error) {
    showError(error);
  }
}

// A file that the browser cannot draw, such as a PDF or a HEIC photo, is shown by its name.
function showFile(file, parent) {
  const image = element("img", {src: file.url, alt: file.name}, parent);
  image.onerror = () => image.replaceWith(element("span", {className: "chip", textContent: file.name}, parent));
}

function showAttached() {
  $("attached").replaceChildren();
  attached.forEach((file, index) => {
    const onclick = () => { attached.splice(index, 1); showAttached(); save(); $("prompt").focus(); };
    const title = "Remove " + file.name, button = element("button", {type: "button", title, ariaLabel: title, onclick}, $("attached"));
    showFile(file, button);
    element("span", {className: "remove", textContent: "×"}, button);
  });
}

async function attach(files) {
  for (const file of [...files]) {
    const url = await new Promise((resolve) => {
      const reader = new FileReader();
      reader.onloadend = () => resolve(reader.result);
      reader.readAsDataURL(file);
    });
    if (url) attached.push({name: file.name, url}); else showError(new Error(`Cannot read ${file.name}.`));
  }
  showAttached();
  save();
}

// Draws the boxes and points that an answer names on a copy of the picture that they are about.
function showBoxes({boxes, size, url}, parent) {
  const frame = element("div", {className: "drawn"}, parent), share = (edge, axis) => `${100 * edge / size[axis]}%`;
  element("img", {src: url, alt: "The answer's boxes", onerror: () => frame.remove()}, frame);
  for (const {label, box, point} of boxes) {
    const [left, top, right, bottom] = box ?? [...point, ...point], drawn = element("span", {className: box ? "box" : "box point"}, frame);
    Object.assign(drawn.style, {left: share(left, 0), top: share(top, 1), width: share(right - left, 0), height: share(bottom - top, 1)});
    element("b", {textContent: label}, drawn);
  }
}

// Returns a function that shows the turn's latest answer, and one that takes the turn away.
function showTurn(turn) {
  const log = $("log"), asked = element("div", {className: "turn user"}, log);
  for (const file of turn.files) showFile(file, asked);
  element("div", {className: "text", textContent: turn.text}, asked);
  const answered = element("div", {className: "turn assistant"}, log);
  const [thought, text, figures] = ["thought", "text", "figures"].map((className) => element("div", {className}, answered));
  const update = () => {
    const follows = log.scrollHeight - log.scrollTop - log.clientHeight < 60;
    [thought.textContent, text.textContent, figures.textContent] = [turn.thought, turn.answer.trimStart(), turn.figures];
    if (turn.drawn && !answered.querySelector(".drawn")) showBoxes({...turn.drawn, url: lastPicture(turn)}, answered);
    if (follows) log.scrollTop = log.scrollHeight;
  };
  update();
  log.scrollTop = log.scrollHeight;
  return [update, () => { asked.remove(); answered.remove(); }];
}

function lastPicture(turn) {
  const upTo = turns.includes(turn) ? turns.slice(0, turns.indexOf(turn)) : turns;
  return [...upTo, turn].flatMap(({files}) => files).at(-1)?.url;
}

function requestBody(latest, before = turns) {
  const part = ({name, url}) => ({type: "file", file: {filename: name, file_data: url, detail: $("detail").value}});
  const question = ({files, text}) => ({role: "user", content: [...files.map(part), {type: "text", text}]});
  const earlier = before.flatMap((turn) => [question(turn), {role: "assistant", content: turn.answer.trimStart()}]);
  const system = $("system").value.trim() ? [{role: "system", content: $("system").value}] : [];
  const number = (id) => $(id).value === "" ? undefined : Number($(id).value);
  const body = {model: $("model").value || undefined, messages: [...system, ...earlier, question(latest)]};
  try {
    if ($("schema").value.trim()) {
      body.response_format = {type: "json_schema", json_schema: {name: "answer", schema: JSON.parse($("schema").value)}};
    }
  } catch (error) {
    throw new Error(`The schema is not valid JSON: ${error.message}`);
  }
  return {...body, temperature: number("temperature"), max_tokens: number("max-tokens")};
}

async function streamAnswer(turn, update, signal) {
  const body = JSON.stringify({...lastBody, stream: true, stream_options: {include_usage: true}});
  const start = performance.now(), notes = [];
  let first = 0, tokens = 0;
  const showFigures = () => {
    const rate = tokens > 1 ? [`${((tokens - 1) * 1000 / Math.max(1, performance.now() - first)).toFixed(1)} tokens/s`] : [];
    const wait = first ? [`First token ${((first - start) / 1000).toFixed(2)} s`] : [];
    turn.figures = [...wait, ...rate, ...notes].join(" · ");
    update();
  };
  try {
    for await (const chunk of events(await call("v1/chat/completions", $("key").value, {method: "POST", body, signal}))) {
      const choice = chunk.choices[0];
      if (choice?.delta.content || choice?.delta.reasoning) {
        first ||= performance.now();
        tokens += 1;
        turn.answer += choice.delta.content ?? "";
        turn.thought += choice.delta.reasoning ?? "";
      }
      if (choice?.boxes) turn.drawn = {boxes: choice.boxes, size: choice.image_size};
      if (choice?.finish_reason === "length") notes.push("cut off at the token limit");
      if (chunk.usage) {
        tokens = chunk.usage.completion_tokens;
        notes.unshift(`${chunk.usage.prompt_tokens} prompt tokens, ${chunk.usage.prompt_tokens_details.cached_tokens} cached`);
      }
      if (first || chunk.usage) showFigures();
    }
  } catch (error) {
    notes.push(signal.aborted ? "stopped" : "cut off");
    showFigures();
    if (!signal.aborted) throw error;
  }
}

// Send and Stop keep their own places, so that a double click cannot land on the other.
function setRunning(controller) {
  running = controller;
  $("send").disabled = !!running;
  $("stop").disabled = !running;
  if ([$("send"), $("stop"), document.body].includes(document.activeElement)) $("prompt").focus();
}

// A message that got no answer goes back to the box. In the chat, it would hold up every later one.
function giveBack({typed, files}) {
  $("prompt").value = [typed, $("prompt").value].filter(Boolean).join("\n");
  attached = [...files, ...attached];
  showAttached();
}

async function send(event) {
  event.preventDefault();
  const typed = $("prompt").value, chat = turns;
  if (running || (!typed.trim() && !attached.length)) return;
  const turn = {typed, text: typed.trim() ? typed : "Describe this image.", files: attached, answer: "", thought: "", figures: "Reading the prompt…"};
  try {
    lastBody = requestBody(turn);
  } catch (error) {
    return showError(error);
  }
  const [update, remove] = showTurn(turn);
  $("prompt").value = "";
  $("curl").disabled = false;
  attached = [];
  showAttached();
  showError(null);
  setRunning(new AbortController());
  let failure = null;
  pending = turn;
  save();
  await streamAnswer(turn, update, running.signal).catch((error) => { failure = error; });
  if (isLeaving) return;
  pending = null;
  if ((failure || running.signal.aborted) && !turn.answer && !turn.thought) {
    remove();
    if (chat === turns) giveBack(turn);
  } else {
    chat.push(turn);
  }
  showError(failure);
  await save();
  setRunning(null);
}

async function copyAsCurl() {
  const command = asCurl(lastBody, !!$("key").value);
  if (navigator.clipboard) {
    await navigator.clipboard.writeText(command);
  } else {  // plain HTTP on another machine
    const area = element("textarea", {value: command}, document.body);
    area.select();
    document.execCommand("copy");
    area.remove();
  }
  $("curl").textContent = "Copied";
  setTimeout(() => { $("curl").textContent = "Copy as curl"; }, 1500);
}

async function newChat() {
  running?.abort();
  [turns, pending, lastBody] = [[], null, null];  // what is in the box stays, for the new chat
  $("curl").disabled = true;
  showError(null);
  await save();
  $("log").replaceChildren();
  $("prompt").focus();
}

async function restore() {
  const typing = keptInTab("typing"), chat = await loadChat(), {settings, model} = typing ?? chat ?? {};
  chosenModel = model ?? "";
  if (!turns.length && !running) {
    for (const [id, value] of Object.entries(settings ?? {})) if (id !== "prompt" || !$(id).value) $(id).value = value;
    [turns, attached] = [chat?.turns ?? [], [...chat?.attached ?? [], ...attached]];
    const cut = chat?.pending && {...chat.pending, ...typing?.answer, figures: "cut off by a reload"};
    if (cut?.answer || cut?.thought) turns.push(cut); else if (cut) giveBack(cut);
    turns.forEach(showTurn);
    showAttached();
    save();
  }
  await findModels();
  try {
    if (turns.length && !lastBody) lastBody = requestBody(turns.at(-1), turns.slice(0, -1));
  } catch {}  // the schema has been edited since
  $("curl").disabled = !lastBody;
}

$("form").onsubmit = send;
$("prompt").onkeydown = (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  $("form").requestSubmit();
};
for (const id of SETTINGS) Object.assign($(id), {onchange: save, oninput: saveTyping});
$("model").onchange = () => { chosenModel = $("model").value; save(); };
window.onpagehide = () => { isLeaving = true; saveTyping(); };
window.onpageshow = (event) => event.persisted && location.reload();
$("stop").onclick = () => running?.abort();
$("curl").onclick = copyAsCurl;
$("key").onchange = findModels;
$("clear").onclick = newChat;
$("attach").onclick = () => $("files").click();
$("files").onchange = async () => { await attach($("files").files); $("files").value = ""; };
document.onpaste = (event) => {
  const text = event.clipboardData.getData("text/plain"), prompt = $("prompt");
  if (!event.clipboardData.files.length) return;
  event.preventDefault();
  prompt.setRangeText(text, prompt.selectionStart, prompt.selectionEnd, "end");
  attach(event.clipboardData.files);
};
document.ondragover = (event) => { event.preventDefault(); document.body.classList.add("dropping"); };
document.ondragleave = () => document.body.classList.remove("dropping");
document.ondrop = (event) => {
  event.preventDefault();
  document.body.classList.remove("dropping");
  attach(event.dataTransfer.files);
};
restore();
