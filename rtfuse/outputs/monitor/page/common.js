export const getElement = (id) => document.getElementById(id);

/** Create an element. Strings among `children` become text, never markup. */
export function createElement(tag, properties = {}, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children);
  return element;
}

/** Return a URL on this server, without any credentials from the page's own URL. */
export function makeUrl(path) {
  return new URL(path, location.origin + location.pathname);
}

export async function callApi(method, path, body) {
  const response = await fetch(makeUrl(`api/${path}`), {
    method,
    headers: { "Content-Type": "application/json" },
    body: JSON.stringify(body),
    signal: AbortSignal.timeout(method === "GET" ? 4000 : 120000),
  });
  const result = await response.json();
  if (!response.ok) throw new Error(result.error);
  return result;
}

/** Run `task` now, and again `intervalMs` after each run ends, for as long as the page is open. */
export async function pollForever(intervalMs, task, onError = () => {}) {
  for (;;) {
    if (!document.hidden) await task().catch(onError);
    await new Promise((resolve) => setTimeout(resolve, intervalMs));
  }
}

export function showMessage(text, isError = false) {
  Object.assign(getElement("message"), { textContent: text, className: isError ? "error" : "" });
}

export const capitalize = (name) => name[0].toUpperCase() + name.slice(1);
