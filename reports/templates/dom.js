// Building elements. Strings only ever become text nodes, so no result can add markup.

const $ = (selector) => document.querySelector(selector);
const $$ = (selector) => [...document.querySelectorAll(selector)];

// Controls, and characters that reorder a line.
const UNSAFE = /[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]/g;
const visible = (text) =>
  text.replace(UNSAFE, (found) => `\\u${found.charCodeAt(0).toString(16).padStart(4, "0")}`);

function append(element, children) {
  for (const child of children) {
    if (Array.isArray(child)) append(element, child);
    else if (child instanceof Node) element.appendChild(child);
    else if (child || child === 0) element.append(visible(String(child)));
  }
}

// A browser would break such a number after the sign of its exponent.
const WITH_AN_EXPONENT = /(-?\d[\d.]*e[-+]?\d+)/;

/** Puts each such number under `root` in an element of its own, so that it stays on one line. */
function keepNumbersWhole(root) {
  const walker = document.createTreeWalker(root, NodeFilter.SHOW_TEXT);
  const texts = [];
  while (walker.nextNode()) texts.push(walker.currentNode);
  for (const text of texts) {
    if (!WITH_AN_EXPONENT.test(text.data) || text.parentElement instanceof SVGElement) continue;
    const parts = text.data.split(WITH_AN_EXPONENT);
    text.replaceWith(...parts.map((part, at) => (at % 2 ? html("span.number", part) : part)));
  }
  return root;
}

function fill(element, ...children) {
  element.replaceChildren();
  append(element, children);
}

function build(element, classes, children) {
  if (classes.length) element.setAttribute("class", classes.join(" "));
  const attributes = children[0]?.constructor === Object ? children.shift() : {};
  for (const name in attributes) {
    if (name.startsWith("on")) element[name] = attributes[name];
    else element.setAttribute(name, attributes[name]);
  }
  append(element, children);
  return element;
}

/** `html("a.quiet", { href }, "text")`. The attributes are optional; empty children are dropped. */
function html(selector, ...children) {
  const [tag, ...classes] = selector.split(".");
  return build(document.createElement(tag), classes, children);
}

function svg(selector, ...children) {
  const [tag, ...classes] = selector.split(".");
  return build(document.createElementNS("http://www.w3.org/2000/svg", tag), classes, children);
}

const number = new Intl.NumberFormat("en").format;
const counted = (count, noun) => `${number(count)} ${noun}${count === 1 ? "" : "s"}`;
const statusLabel = (mark, text = markName(mark)) => html(`span.status.${mark}`, text);
const withCode = (text) =>
  text.split(/`([^`]+)`/).map((part, at) => (at % 2 ? html("code", part) : part));
const code = (text) => html("pre", { tabindex: 0 }, text);
/** A case id that wraps between its parts. */
const caseName = (id) => html("code", id.split(/(?<=[/[,])/).map((part) => [part, html("wbr")]));
const empty = (text) => html("p.card.empty", text);
const card = (title, note, ...body) =>
  html("section.card", html("h2", title), note && html("p.quiet", note), body);
const rowHead = (...content) => html("th", { scope: "row" }, content);
const heads = (titles) =>
  html("thead", html("tr", titles.map((title) => html("th", { scope: "col" }, title))));

function some(names, limit) {
  const extra = names.length - limit;
  return names.slice(0, limit).join(", ") + (extra > 0 ? ` and ${number(extra)} more` : "");
}
