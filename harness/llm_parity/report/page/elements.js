"use strict";
// Everything from a case enters the page as a text node, never as markup.

const HIDDEN = /[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]/g;
const printable = (text) => String(text).replace(HIDDEN, (c) => `\\u${c.charCodeAt(0).toString(16).padStart(4, "0")}`);
const number = (value) => (value == null ? "–" : String(Number(value.toPrecision(3))));

function fill(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  for (const child of children.flat(3)) {
    if (child || child === 0) node.append(child instanceof Node ? child : printable(child));
  }
  return node;
}
const html = (tag, attributes = {}, ...children) => fill(document.createElement(tag), attributes, children);
const svg = (tag, attributes = {}, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

function table(header, rows) {
  const line = (tag, cells) => html("tr", {}, cells.map((cell) => html(tag, {}, cell)));
  return html("div", { class: "scroll short values", tabindex: 0 }, html("table", {}, line("th", header), rows.map((row) => line("td", row))));
}
const folded = (title, ...content) => html("details", {}, html("summary", {}, title), content);
