// The trees that markdown.py makes, as elements. A tree is text, or `[tag, attributes, ...children]`.

import { copy, element } from "./dom.js";

/** Changes only what differs from `shown`, so that a growing reply can be selected and clicked. */
export function showTrees(parent, trees, shown = []) {
  for (const [index, tree] of trees.entries()) {
    const [node, old] = [parent.childNodes[index], shown[index]];
    if (tree === old) continue;
    if (!node) parent.append(fromTree(tree));
    else if (isText(tree) && isText(old) && tree.startsWith(old)) node.appendData(tree.slice(old.length));
    else if (isSameElement(tree, old)) showTrees(holderOf(node), tree.slice(2), old.slice(2));
    else node.replaceWith(fromTree(tree));
  }
  while (parent.childNodes.length > trees.length) parent.lastChild.remove();
}

const isText = (tree) => typeof tree === "string";
const isSameElement = (tree, other) => !isText(tree) && JSON.stringify(tree.slice(0, 2)) === JSON.stringify(other.slice(0, 2));
const holderOf = (made) => (made.matches("figure") ? made.querySelector("code") : made);

function fromTree(tree) {
  if (isText(tree)) return tree;
  const [tag, { language, ...attributes }, ...children] = tree;
  const made = tag === "pre" ? codeBlock(language) : element(tag);
  for (const [name, value] of Object.entries(attributes)) made.setAttribute(name, value);
  if (attributes.href) Object.assign(made, { title: attributes.href, target: "_blank", rel: "noreferrer" });
  // A list's numbers hang to its left, where there is room for two digits.
  const number = attributes.value ?? attributes.start;
  if (number > 99) made.style.marginInlineStart = `${String(number).length - 2}ch`;
  holderOf(made).append(...children.map(fromTree));
  return made;
}

function codeBlock(language) {
  const code = element("code");
  const button = element("button", { className: "quiet small", ariaLabel: "Copy code" }, "Copy");
  button.onclick = () => copy(code.textContent, button);
  return element("figure", { className: "code" }, element("figcaption", {}, language, button), element("pre", {}, code));
}
