// Changes a part of the page in place, so that its focus, selection and scrolling survive.

const keyOf = (node) => `${node.nodeName} ${node.id ?? ""}`;

// Makes the node `shown` equal to `fresh`. Children are paired by their tag and id, in order.
export function patch(shown, fresh) {
  if (shown.isEqualNode(fresh)) return;
  if (!(shown instanceof Element)) {
    shown.nodeValue = fresh.nodeValue;
    return;
  }
  if (shown instanceof HTMLDetailsElement) fresh.open = shown.open; // The user has opened or closed it.
  for (const name of shown.getAttributeNames()) if (!fresh.hasAttribute(name)) shown.removeAttribute(name);
  for (const { name, value } of fresh.attributes) if (shown.getAttribute(name) !== value) shown.setAttribute(name, value);

  const unpaired = [...shown.childNodes];
  const children = [...fresh.childNodes].map((child) => {
    const at = unpaired.findIndex((old) => keyOf(old) === keyOf(child));
    if (at < 0) return child;
    const [old] = unpaired.splice(at, 1);
    patch(old, child);
    return old;
  });
  for (const old of unpaired) old.remove();
  children.forEach((child, at) => {
    // An element that is moved loses the focus, so the text in its way is moved instead.
    while (child instanceof Element && shown.childNodes[at] instanceof Text) shown.childNodes[at].remove();
    if (shown.childNodes[at] !== child) shown.insertBefore(child, shown.childNodes[at] ?? null);
  });
}
