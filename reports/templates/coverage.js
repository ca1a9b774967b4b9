// Which ops a run judged, with the names behind each count. `coverage.py` does the counting.

const COVERAGE_NOTE =
  "Counted from the calls that were seen. All overloads of an ATen op count as one. An op has a " +
  "failure if it is a culprit, and probably has one if that is only a guess.";
const GROUP_TONES = {
  "ran natively": "pass",
  "fell back": "fallback",
  "could not be told": "unplaced",
  "with a failure": "fail",
  "probably with a failure": "flaky",
  "left out": "unsupported",
  "not reached": "skipped",
  "not judged": "skipped",
};

function coverage({ run, q }) {
  const [partial, scopes] = runs[run].coverage;
  if (!scopes.length) return empty("This run did not count its coverage. Use --suite=all.");
  const words = wordsOf(q);
  const cards = scopes.map(([title, link, judged, ofThose, gaps]) => {
    const group = (classes, label, names, href) =>
      nameGroup(`${title} ${label}`, classes, label, names, words, href);
    const linkBy = (filter, extra) => (name) =>
      linkTo({ view: "cases", run, [filter]: name, ...extra });
    const toCases = linkBy(link);
    const toFailures = link === "aten" ? linkBy("culprit") : linkBy(link, { status: "failure" });
    const links = {
      "fell back": linkBy("fallback"),
      "with a failure": toFailures,
      "probably with a failure": toFailures,
    };
    const size = (names) => Object.keys(names).length;
    const parts = [["pass", judged], ...Object.entries(gaps).map(([l, n]) => [GROUP_TONES[l], n])];
    const total = parts.reduce((sum, [, names]) => sum + size(names), 0);
    const segment = ([tone, names]) =>
      size(names) > 0 && html(`span.${tone}`, { style: `flex-grow: ${size(names)}` });
    return html(
      "section.card.coverage",
      html("h2", title, " ", html("small", `${number(size(judged))} of ${number(total)} judged`)),
      html("div.bar", parts.map(segment)),
      group("", "judged", judged, toCases),
      Object.entries(ofThose).map(([label, names]) =>
        group("part", label, names, links[label] ?? toCases),
      ),
      Object.entries(gaps).map(([label, names]) => group("", label, names)),
    );
  });
  return [
    partial && html("p.notice", html("b", "This coverage is partial: "), partial),
    html("p.quiet", COVERAGE_NOTE),
    cards,
  ];
}

/** A count that opens to its names, those with the same reason together. A search opens it. */
function nameGroup(key, classes, label, names, words, href) {
  const all = Object.entries(names);
  const matches = ([name, reason]) => words.every((word) => isInNames(word, [name], reason));
  const found = ranked(all.filter(matches), ([name]) => closeness(words, name));
  const count = (words.length && all.length ? `${number(found.length)} of ` : "") + number(all.length);
  const tone = all.length > 0 && GROUP_TONES[label];
  const summary = [html("b", count), " ", tone ? statusLabel(tone, label) : label];
  if (!found.length) return html(`p.names.quiet.${classes}`, html("b", count), " ", label);
  const body = () => {
    const reasons = new Map();
    for (const [name, reason] of found) {
      if (!reasons.has(reason)) reasons.set(reason, []);
      reasons.get(reason).push(html("li", href ? html("a", { href: href(name) }, name) : name));
    }
    return [...reasons].map(([reason, items]) => [
      reason && html("p", withCode(reason)),
      html("ul", items),
    ]);
  };
  return disclosure(key, `names.${classes}`, summary, body, words.length > 0);
}
