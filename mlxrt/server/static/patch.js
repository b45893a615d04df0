// Changes nodes in place. One that is replaced loses its click, focus, selection and scroll position.

// Makes `old`, the last children of `parent`, look like `wanted`. Returns the nodes that stand there now.
export function patch(parent, old, wanted) {
  for (const node of old.slice(wanted.length)) node.remove();
  return wanted.map((node, index) => (old[index] ? patchNode(old[index], node) : parent.appendChild(node)));
}

function patchNode(old, wanted) {
  if (!isAlike(old, wanted)) {
    old.replaceWith(wanted);
    return wanted;
  }
  if (old instanceof Text) patchText(old, wanted.data);
  else patch(old, [...old.childNodes], [...wanted.childNodes]);
  return old;
}

function patchText(node, text) {
  if (!text.startsWith(node.data)) node.data = text;
  else if (text.length > node.length) node.appendData(text.slice(node.length));
}

function isAlike(old, wanted) {
  if (old.nodeName !== wanted.nodeName) return false;
  // A button changes its own label, to say that it has copied.
  if (old instanceof Text || old instanceof HTMLButtonElement) return true;
  if (old.attributes.length !== wanted.attributes.length) return false;
  return [...wanted.attributes].every(({ name, value }) => old.getAttribute(name) === value);
}
