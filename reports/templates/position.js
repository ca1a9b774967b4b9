// The reader's position in a view: what is open, how long each list is, and how far down they are.
// It is kept with the browser's history entry, so that Back and reload return to it.

const SAVE_DELAY_MS = 100; // Browsers limit how often a history entry may be replaced.

/** What the view that is being drawn must restore. Null for a view that is new. */
let restoring = null;
let isPrinting = false;
let pendingSave;

const wasOpen = (key) => restoring?.open[key];
const wasShown = (key) => restoring?.shown[key];
const explorerTop = () => $("#explorer").getBoundingClientRect().top;
const focusable = () => $$(":is(#summary, #view) :is(a, summary, button), #portability a");

function currentPosition() {
  const byKey = (selector, read) =>
    Object.fromEntries($$(selector).map((element) => [element.dataset.key, read(element)]));
  return {
    open: byKey("details[data-key]", (details) => details.open),
    shown: byKey(".more", (button) => Number(button.dataset.shown)),
    explorerTop: explorerTop(),
    focus: focusable().indexOf(document.activeElement),
  };
}

function savePosition() {
  clearTimeout(pendingSave);
  if (!isPrinting) history.replaceState(currentPosition(), "");
}

function savePositionSoon() {
  clearTimeout(pendingSave);
  pendingSave = setTimeout(savePosition, SAVE_DELAY_MS);
}

/** Calls `draw`, and puts the reader back where they were in what it draws. */
function restorePosition(position, draw) {
  restoring = position;
  draw();
  restoring = null;
  for (const details of $$("#summary details")) details.open = position.open[details.dataset.key];
  scrollBy(0, explorerTop() - position.explorerTop);
  focusable()[position.focus]?.focus({ preventScroll: true });
}

function trackPosition() {
  history.scrollRestoration = "manual";
  $$("#summary details").forEach((details, at) => (details.dataset.key = `summary ${at}`));
  addEventListener("scroll", savePositionSoon);
  addEventListener("toggle", savePositionSoon, { capture: true });
  addEventListener("beforeunload", savePosition);
  // This comes before a link is followed, and after a list has grown.
  addEventListener("click", savePosition);
}
