// The settings form. A field's name is its path in the settings, such as "picture.palette".
import { callApi, getElement, createElement, showMessage } from "./common.js";
import { parseNumber } from "./numbers.js";

const form = getElement("settings");
const editedFields = new Set(); // text fields with input that has not been submitted
const pendingValues = new Map(); // by field: the latest value that is queued and not yet sent
const errorMessages = new Map(); // by field: why its last value was not applied
const liveTexts = new WeakMap(); // by field: the rig's value at the last refresh
let requestQueue = Promise.resolve();
let queuedCount = 0;
let completedCount = 0;

const isTextField = (field) => field.type === "text";
const isCheckbox = (field) => field.type === "checkbox";
const readText = (field) => (isCheckbox(field) ? String(field.checked) : field.value);

/** Run `task` after all earlier ones, so that requests take effect in the order of the user's actions. */
function enqueueTask(task) {
  queuedCount++;
  requestQueue = requestQueue.then(task).finally(() => completedCount++);
}

/** Show every field's error, followed by `extraMessages`. */
function showErrors(...extraMessages) {
  const messages = [...errorMessages.values(), ...extraMessages];
  showMessage(messages.join(". "), messages.length > 0);
}

/** Set the error of `field`, or clear it if `message` is undefined. */
function setFieldError(field, message) {
  if (message) errorMessages.set(field, message);
  else errorMessages.delete(field);
  field.setAttribute("aria-invalid", Boolean(message));
  showErrors();
}

function getFieldText(field, settings) {
  const value = field.name.split(".").reduce((section, key) => section?.[key], settings);
  return value === "auto" ? "" : String(value ?? "");
}

/** Set the value of `field` and keep its selection, so that the next keystroke does what the user expects. */
function replaceText(field, text) {
  if (isCheckbox(field)) {
    field.checked = text === "true";
    return;
  }
  const { selectionStart: start, selectionEnd: end, value: oldText } = field;
  field.value = text;
  if (isTextField(field) && field === document.activeElement) {
    const mapIndex = (index) => (index === oldText.length ? text.length : index);
    field.setSelectionRange(start && mapIndex(start), mapIndex(end));
  }
}

/** Show `settings`. Unsubmitted text stays, and rejected text stays until the rig's value changes. */
function fillForm(settings) {
  for (const field of form.querySelectorAll("[name]")) {
    const text = getFieldText(field, settings);
    if (errorMessages.has(field) && text !== liveTexts.get(field)) setFieldError(field);
    liveTexts.set(field, text);
    const hasUserText = editedFields.has(field) || (isTextField(field) && errorMessages.has(field));
    if (!hasUserText && readText(field) !== text) replaceText(field, text);
  }
}

/** Return the JSON value for `text` in `field`. Empty text and the placeholder give null, the default. */
function parseField(field, text) {
  if (field.tagName === "SELECT") return text;
  if (isCheckbox(field)) return text === "true";
  if (["", field.placeholder].includes(text.trim().toLowerCase())) return null;
  try {
    return parseNumber(text);
  } catch (error) {
    throw new RangeError(`${field.labels[0].textContent.trim()}: ${error.message}`);
  }
}

/** Queue the value of `field`. It replaces a queued value, so that dragging a slider builds no backlog. */
function submitField(field) {
  const isQueued = pendingValues.has(field);
  editedFields.delete(field);
  pendingValues.set(field, readText(field));
  if (isQueued) return;
  enqueueTask(async () => {
    const text = pendingValues.get(field);
    pendingValues.delete(field);
    try {
      const patch = field.name.split(".").reduceRight((inner, key) => ({ [key]: inner }), parseField(field, text));
      const settings = await callApi("PATCH", "settings", patch);
      liveTexts.set(field, getFieldText(field, settings));
      setFieldError(field);
    } catch (error) {
      setFieldError(field, error.message);
    }
  });
}

function saveSettings() {
  editedFields.forEach(submitField); // in Safari, clicking a button does not move the focus
  enqueueTask(async () => {
    try {
      const { file } = await callApi("POST", "settings/save");
      if (errorMessages.size) showErrors(`The other settings were saved in ${file}`);
      else showMessage(`Saved in ${file}`);
    } catch (error) {
      showErrors(`Not saved: ${error.message}`);
    }
  });
}

/** Escape restores the rig's value. In a text field the arrow keys add or subtract its `data-step`, or 1. */
function handleKey(event) {
  const { key, target: field } = event;
  const step = { ArrowUp: 1, ArrowDown: -1 }[key] * (field.dataset.step ?? 1);
  if (key === "Escape" && liveTexts.has(field)) {
    editedFields.delete(field);
    if (isCheckbox(field)) replaceText(field, liveTexts.get(field));
    else field.value = liveTexts.get(field);
    setFieldError(field);
  } else if (step && isTextField(field)) {
    event.preventDefault();
    try {
      field.value = Number(((parseField(field, field.value) ?? (Number(field.placeholder) || 0)) + step).toPrecision(12));
      submitField(field);
    } catch (error) {
      setFieldError(field, error.message);
    }
  }
}

export async function refreshSettings() {
  const completedBefore = completedCount;
  const settings = await callApi("GET", "settings");
  if (queuedCount === completedBefore) fillForm(settings); // otherwise `settings` may predate a change
}

/** Show the controls and choices that apply to this rig. */
export function buildSettings({ choices, cameras, registration }) {
  const createOptions = (names) => names.map((name) => createElement("option", { value: name }, name));
  form.elements["fusion.method"].replaceChildren(...createOptions(choices.methods));
  form.elements["picture.palette"].replaceChildren(...createOptions(choices.palettes));
  const features = new Set(Object.keys(cameras));
  if (features.has("visible") || features.has("polar")) features.add("fusion"); // a thermal camera alone is not fused
  for (const control of form.querySelectorAll("[data-needs]")) {
    control.hidden = !control.dataset.needs.split(" ").every((feature) => features.has(feature));
  }

  const warpedRoles = Object.keys(registration.cameras);
  getElement("alignment").hidden = !warpedRoles.length;
  for (const oldRow of getElement("alignment").querySelectorAll(".columns")) oldRow.remove();
  for (const role of warpedRoles) {
    const row = getElement("nudge").content.cloneNode(true);
    row.querySelector("span").textContent = `Nudge ${role}`;
    for (const field of row.querySelectorAll("input")) field.name = `registration.nudge.${role}.${field.dataset.key}`;
    getElement("alignment").append(row);
  }
}

form.addEventListener("input", ({ target }) => (isTextField(target) ? editedFields.add(target) : submitField(target)));
form.addEventListener("change", ({ target }) => isTextField(target) && submitField(target));
form.addEventListener("focusout", ({ target }) => editedFields.has(target) && submitField(target));
form.addEventListener("keydown", handleKey);
form.addEventListener("submit", (event) => event.preventDefault());
getElement("save").onclick = saveSettings;
