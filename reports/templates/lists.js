// Lists that grow and parts that open. Each has a key, by which `position.js` remembers it.

const LARGEST_PAGE = 500;

/** A disclosure whose body is built when it first opens. */
function disclosure(key, classes, summary, body, isOpen = false) {
  const details = html(`details.${classes}`, { "data-key": key }, html("summary", summary));
  details.reveal = () => {
    if (details.children.length === 1) details.append(html("div.body", body()));
    details.open = true;
  };
  details.ontoggle = () => details.open && details.reveal();
  if (wasOpen(key) ?? isOpen) details.reveal();
  return details;
}

/** Fills `container` in ever larger pages. Returns the button that adds the next page. */
function pager(key, container, items, render, pageSize) {
  let shown = 0;
  const button = html("button.more", { "data-key": key });
  const extend = (count) => {
    const page = items.slice(shown, shown + count).map((item, at) => render(item, shown + at));
    container.append(...page);
    shown += page.length;
    button.dataset.shown = shown;
    button.textContent = `Show more (${number(items.length - shown)} left)`;
    button.hidden = shown === items.length;
    return page;
  };
  button.onclick = () => {
    const page = extend(Math.max(pageSize, Math.min(shown, LARGEST_PAGE)));
    page[0].querySelector("summary, a")?.focus();
  };
  extend(Math.max(pageSize, wasShown(key) ?? 0));
  return button;
}

function paged(key, items, render, pageSize) {
  const list = html("div.list");
  return [list, pager(key, list, items, render, pageSize)];
}

/** Sorts by a small whole number, and keeps the order of items that have the same. */
function ranked(items, rank) {
  const ranks = [];
  for (const item of items) (ranks[rank(item)] ??= []).push(item);
  return [].concat(...ranks.filter(Boolean));
}
