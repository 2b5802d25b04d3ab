// DOM helpers. Strings only ever become text nodes, so model text is never parsed as markup.

const byId = (id) => document.getElementById(id);

function filled(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === "function") node.addEventListener(name, value);
    else node.setAttribute(name, value);
  }
  for (const child of children.flat()) if (child || child === 0) node.append(child);
  return node;
}

const element = (tag, attributes = {}, ...children) =>
  filled(document.createElement(tag), attributes, children);

const shape = (tag, attributes = {}, ...children) =>
  filled(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

const colour = (number) => `var(--colour-${number % 9})`;

function swatch(fill) {
  const node = element("i", { class: "swatch" });
  node.style.background = fill;
  return node;
}

function formatted(value) {
  if (value === null || value === undefined) return "–";
  const size = Math.abs(value);
  if (size && (size < 1e-3 || size >= 1e7)) return value.toExponential(2).replace(/\.?0+e/, "e");
  if (size >= 1000) return Math.round(value).toLocaleString("en");
  // Add digits until 0.9996 no longer shows as 1. Digits beyond the seventh are rounding noise.
  let digits = size < 1 ? 3 : 4;
  while (digits < 7 && !Number.isInteger(value) && Number.isInteger(Number(value.toPrecision(digits)))) digits++;
  return String(Number(value.toPrecision(digits)));
}

const counted = (count, noun) => `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;
