// What both halves of the page need from the browser.

export const byId = (id) => document.getElementById(id);
export const newId = () => crypto.getRandomValues(new Uint32Array(4)).join("-");
export const sleep = (ms) => new Promise((resolve) => setTimeout(resolve, ms));

/** Strings become text nodes, so nothing that a user, model or tool wrote is read as markup. */
export function element(tag, properties, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children);
  return node;
}

/** The second half of a double click is ignored: by then, another button may be under it. */
export function onClick(button, action) {
  button.onclick = (event) => {
    if (event.detail < 2) action();
  };
  return button;
}
