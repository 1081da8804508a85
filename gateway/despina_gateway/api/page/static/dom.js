// Making elements. Whatever a model or a server says becomes a text node, never markup.

/** The page's elements, by id. */
export const ui = Object.fromEntries([...document.querySelectorAll("[id]")].map((each) => [each.id, each]));

export function element(tag, properties = {}, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

/** Leaves equal text alone, so that a selection lasts and a screen reader does not repeat it. */
export function setText(target, text) {
  if (target.textContent !== text) target.textContent = text;
}

export const isSameList = (one, other) => one.length === other.length && one.every((each, index) => each === other[index]);

/** Says something above the message box. With no words, it clears what was said. */
export function notify(...words) {
  ui.notice.replaceChildren(...words);
}

export const hasTouchScreen = () => matchMedia("(pointer: coarse)").matches;

/** Not on a touch screen, where it would raise the keyboard over the reply. */
export function focusDraft() {
  if (!hasTouchScreen()) ui.draft.focus();
}

export function copy(text, button) {
  // navigator.clipboard is missing over plain HTTP, which is how a home server is reached.
  const holder = document.body.appendChild(element("textarea", { className: "unseen", value: text, readOnly: true }));
  holder.select();
  button.textContent = document.execCommand("copy") ? "Copied" : "Not copied";
  holder.remove();
  button.focus({ preventScroll: true });
  setTimeout(() => (button.textContent = "Copy"), 1500);
}
