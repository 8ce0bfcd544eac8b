// The page of `mql serve`. Text is only ever inserted as text nodes, so markup is never parsed.
const LONG_VIDEO_SECONDS = 45;
const elements = Object.fromEntries([...document.querySelectorAll("[id]")].map((x) => [x.id, x]));
const { player, still, progress, results } = elements;

let limits = null; // The response of /v1/model.
let video = null; // The chosen `file`, its object `url`, and the promise of its `upload`.
let pendingVideo = null; // The video of the question in progress.
let isLocateEdited = false; // Whether the user has set the checkbox since choosing the video.
const openRequests = new Set();

function createElement(tag, properties, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children);
  return element;
}

function createBar(fraction) {
  const bar = createElement("span", { className: "bar" });
  bar.style.width = `${100 * fraction}%`;
  return bar;
}

function formatTime(seconds) {
  const tenths = Math.round(10 * seconds);
  return `${Math.floor(tenths / 600)}:${((tenths % 600) / 10).toFixed(1).padStart(4, "0")}`;
}

function showProgress(text, fraction) {
  elements.status.textContent = text;
  progress.hidden = !text;
  if (fraction === undefined) progress.removeAttribute("value");
  else progress.value = fraction;
}

function showError(error) {
  showProgress("");
  elements.error.textContent = error.message;
}

// Uses XMLHttpRequest, because fetch does not report upload progress.
function sendRequest(path, fields, onProgress) {
  return new Promise((resolve, reject) => {
    const request = new XMLHttpRequest();
    request.open(fields ? "POST" : "GET", path);
    request.responseType = "json";
    const token = elements.token.value.replace(/[^!-~]/g, "");
    if (token) request.setRequestHeader("Authorization", `Bearer ${token}`);
    request.upload.onprogress = (event) => onProgress?.(event.loaded / event.total);
    request.onerror = request.onabort = () => reject(new Error("The server cannot be reached."));
    request.onloadend = () => openRequests.delete(request);
    if (fields) openRequests.add(request);
    request.onload = () => {
      const { status, response } = request;
      if (status === 200 && response) return resolve(response);
      let message = response?.error ?? `The server responded with status ${status}.`;
      if (status === 401) {
        elements["token-form"].hidden = false;
        elements.token.focus();
        message = token ? "That token is incorrect." : "Enter the server's token.";
      }
      reject(Object.assign(new Error(message), { status }));
    };
    const form = fields && new FormData();
    for (const [name, value] of Object.entries(fields ?? {})) form.append(name, value);
    request.send(form);
  });
}

async function fetchModelInfo() {
  elements.error.textContent = "";
  limits = await sendRequest("v1/model");
  elements["token-form"].hidden = true;
  elements.model.textContent = limits.model + (limits.version && `, version ${limits.version}`);
}

// Returns the promise of the target's upload. A failed upload is started again by the next call.
function uploadVideo(target) {
  target.upload ??= (async () => {
    if (target.file.size > limits?.max_upload_bytes) {
      const megabytes = (limits.max_upload_bytes / 2 ** 20).toLocaleString("en");
      throw new Error(`The file is over the limit of ${megabytes} MiB.`);
    }
    const report = (fraction) => target === video && showProgress("Uploading…", fraction);
    report(0);
    return sendRequest("v1/videos", { video: target.file }, report);
  })().catch((error) => {
    target.upload = null;
    throw error;
  });
  return target.upload;
}

async function chooseFile(file) {
  if (!file) return;
  if (video) URL.revokeObjectURL(video.url);
  const target = (video = { file, url: URL.createObjectURL(file) });
  const isImage = file.type.startsWith("image/");
  for (const request of openRequests) request.abort(); // The server then stops its work.
  isLocateEdited = false;
  player.pause();
  player.hidden = isImage;
  still.hidden = !isImage;
  (isImage ? still : player).src = target.url;
  elements.unplayable.hidden = true;
  elements["file-name"].textContent = file.name;
  elements.drop.classList.add("has-file");
  elements.error.textContent = elements.start.value = elements.end.value = "";
  elements.ask.ariaDisabled = null;
  results.replaceChildren();
  elements.question.focus();
  try {
    const { duration } = await uploadVideo(target);
    if (target !== video || target === pendingVideo) return;
    if (!isLocateEdited) elements.locate.checked = duration > LONG_VIDEO_SECONDS;
    showProgress("");
  } catch (error) {
    if (target !== video) return;
    elements.unplayable.hidden = true;
    showError(error);
  }
}

async function requestAnswer(target, fields, mayUploadAgain) {
  const { video_id } = await uploadVideo(target);
  if (target === video) showProgress(fields.locate ? "Searching the video…" : "Answering…");
  try {
    return await sendRequest("v1/ask", { video_id, explain: true, ...fields });
  } catch (error) {
    if (error.status !== 404 || !mayUploadAgain) throw error;
    target.upload = null; // The server has evicted the video, or has restarted.
    return requestAnswer(target, fields, false);
  }
}

async function askQuestion() {
  const target = video;
  if (!target) return showError(new Error("Choose a video first."));
  if (target === pendingVideo) return;
  const names = ["question", "choices", "start", "end"];
  const fields = Object.fromEntries(names.map((name) => [name, elements[name].value.trim()]));
  fields.locate = elements.locate.checked;
  fields.top = fields.locate ? 3 : 5;
  pendingVideo = target;
  elements.ask.ariaDisabled = "true";
  elements.error.textContent = "";
  try {
    const response = await requestAnswer(target, fields, true);
    if (target !== video) return;
    showProgress("");
    results.prepend(renderResult(response.results[0], response.images));
    results.firstChild.scrollIntoView({ block: "nearest" });
  } catch (error) {
    if (target === video) showError(error);
  } finally {
    if (target === pendingVideo) pendingVideo = elements.ask.ariaDisabled = null;
  }
}

function createSeekButton(time, properties, ...children) {
  const button = createElement("button", { type: "button", ...properties }, ...children);
  button.disabled = time === undefined || player.hidden;
  button.addEventListener("click", () => {
    player.currentTime = time;
    player.scrollIntoView({ block: "nearest" });
  });
  return button;
}

function renderFrames(frames, images) {
  const maxWeight = Math.max(...frames.map((frame) => frame.weight ?? 0));
  const buttons = frames.map(({ time, weight, image }) => {
    const label = time === undefined ? "" : formatTime(time);
    const share = maxWeight ? `, ${Math.round(100 * weight)}% of the attention` : "";
    const children = [createElement("img", { src: images[image], alt: "" }), label];
    if (maxWeight) children.splice(1, 0, createBar(weight / maxWeight));
    const title = (label ? `Seek to ${label}` : "The image") + share;
    return createSeekButton(time, { title, ariaLabel: title }, ...children);
  });
  const caption = maxWeight ? "Frames, with the model's attention to each" : "The model's frames";
  return [
    createElement("p", { className: "note" }, caption),
    createElement("div", { className: "frames" }, ...buttons),
  ];
}

function renderAnswers({ answers, abstained, frames, start, end }, images) {
  const section = createElement("div", { className: "moment" });
  if (start !== undefined) {
    const label = `${formatTime(start)} to ${formatTime(end)}`;
    section.append(createSeekButton(start, { className: "span" }, label));
  }
  if (abstained) {
    const text = "No answer: the model is not sure enough. Its candidates were:";
    section.append(createElement("p", { className: "abstained" }, text));
  }
  const rows = answers.map(({ answer, probability }) => {
    const cells = [answer, `${(100 * probability).toFixed(1)}%`, createBar(probability)];
    return createElement("tr", {}, ...cells.map((cell) => createElement("td", {}, cell)));
  });
  section.append(createElement("table", { className: abstained ? "uncertain" : "" }, ...rows));
  if (frames) {
    section.append(...renderFrames(frames[0].time === undefined ? [frames[0]] : frames, images));
  }
  return section;
}

function renderResult(result, images) {
  const sections = (result.moments ?? [result]).map((moment) => renderAnswers(moment, images));
  return createElement("article", {}, createElement("h2", {}, result.question), ...sections);
}

function handleSubmit(id, action) {
  elements[id].addEventListener("submit", (event) => {
    event.preventDefault();
    action().catch(showError);
  });
}

handleSubmit("ask-form", askQuestion);
handleSubmit("token-form", fetchModelInfo);
elements.file.addEventListener("change", () => chooseFile(elements.file.files[0]));
elements.locate.addEventListener("change", () => (isLocateEdited = true));
for (const media of [player, still]) {
  media.addEventListener("error", () => {
    media.hidden = true;
    elements.unplayable.hidden = Boolean(elements.error.textContent);
  });
}
for (const type of ["dragover", "dragleave", "drop"]) {
  document.addEventListener(type, (event) => {
    if (!event.dataTransfer.types.includes("Files")) return;
    event.preventDefault();
    document.body.classList.toggle("dragging", type === "dragover");
    if (type === "drop") chooseFile(event.dataTransfer.files[0]);
  });
}
fetchModelInfo().catch(showError);
