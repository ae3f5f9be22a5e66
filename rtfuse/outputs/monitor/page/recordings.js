// The list of recordings, and the dialog that plays one.
import { makeUrl, callApi, getElement, createElement } from "./common.js";

const dialog = getElement("playback");
const player = dialog.querySelector("video");
let renderedListJson = "";

dialog.onclose = () => {
  player.removeAttribute("src");
  player.load();
};

function createRow({ name, bytes }) {
  const url = makeUrl(`api/recordings/${encodeURIComponent(name)}`);
  const playRecording = () => {
    dialog.querySelector("strong").textContent = name;
    player.src = url;
    dialog.showModal();
  };
  return createElement(
    "li", {},
    createElement("span", {}, `${name} · ${(bytes / 1e6).toFixed(1)} MB`),
    createElement("button", { onclick: playRecording }, "Play"),
    createElement("a", { href: url, download: name }, "Download"),
  );
}

export async function refreshRecordings() {
  if (getElement("recordings-section").hidden) return;
  const { recordings } = await callApi("GET", "recordings");
  if (renderedListJson === (renderedListJson = JSON.stringify(recordings))) return;
  getElement("recordings").replaceChildren(...recordings.map(createRow));
}
