// Building elements. Strings only ever become text nodes, so no result can add markup.

const $ = (selector) => document.querySelector(selector);

// Controls, and characters that reorder a line.
const UNSAFE = /[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]/g;
const visible = (text) =>
  text.replace(UNSAFE, (found) => `\\u${found.charCodeAt(0).toString(16).padStart(4, "0")}`);

function nodes(children) {
  return children
    .flat(Infinity)
    .filter((child) => child || child === 0)
    .map((child) => (child instanceof Node ? child : visible(String(child))));
}

const fill = (element, ...children) => element.replaceChildren(...nodes(children));

function build(element, classes, children) {
  element.classList.add(...classes.filter(Boolean));
  const attributes = children[0]?.constructor === Object ? children.shift() : {};
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) element[name] = value;
    else element.setAttribute(name, value);
  }
  fill(element, children);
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
const statusLabel = (status, text = status) => html(`span.status.${status}`, text);
/** A case id that wraps between its parts. */
const caseName = (id) => html("code", id.split(/(?<=[/[,])/).map((part) => [part, html("wbr")]));
const empty = (text) => html("p.card.empty", text);
const card = (title, note, ...body) =>
  html("section.card", html("h2", title), note && html("p.quiet", note), body);
const scroller = (label, content) =>
  html("div.scroll", { tabindex: 0, role: "group", "aria-label": label }, content);
const rowHead = (...content) => html("th", { scope: "row" }, content);
const heads = (titles) =>
  html("thead", html("tr", titles.map((title) => html("th", { scope: "col" }, title))));

function some(names, limit) {
  const extra = names.length - limit;
  return names.slice(0, limit).join(", ") + (extra > 0 ? ` and ${number(extra)} more` : "");
}

/** A disclosure whose body is built when it first opens. */
function disclosure(classes, summary, body, isOpen = false) {
  const details = html(`details.${classes}`, html("summary", summary));
  details.reveal = () => {
    if (details.children.length === 1) details.append(html("div.body", body()));
    details.open = true;
  };
  details.ontoggle = () => details.open && details.reveal();
  if (isOpen) details.reveal();
  return details;
}

/** Fills `container` in ever larger pages. Returns the button that adds the next page. */
function pager(container, items, render, pageSize) {
  let shown = 0;
  const button = html("button.more");
  const extend = () => {
    const next = items.slice(shown, shown + Math.max(pageSize, Math.min(shown, 500)));
    const page = next.map((item, at) => render(item, shown + at));
    container.append(...page);
    shown += page.length;
    button.textContent = `Show more (${number(items.length - shown)} left)`;
    button.hidden = shown === items.length;
    return page;
  };
  button.onclick = () => extend()[0].querySelector("summary, a")?.focus();
  extend();
  return button;
}

function paged(items, render, pageSize) {
  const list = html("div.list");
  return [list, pager(list, items, render, pageSize)];
}
