// Lists of cases: those of one run, and those of all runs side by side.

const PAGE_SIZE = 50;
const CHANGE_TONES = {
  regression: "fail",
  "failure in a new case": "fail",
  fix: "pass",
  other: "deviation",
};

function cases(selected, { run }) {
  const urgency = ({ outcomes: { [run]: outcome } }) =>
    outcome.rank + (outcome.findings ? 0 : MARKS.length);
  const line = (row) => caseLine(row, run, selected.length === 1);
  return html("div.card.flush", paged("cases", ranked(selected, urgency), line, PAGE_SIZE));
}

function compare(selected, state) {
  const suites = new Grid();
  for (const { suite, outcomes } of selected) {
    outcomes.forEach((outcome, run) => outcome && suites.add(suite, run, outcome));
  }
  const directions = Object.keys(CHANGE_TONES);
  const fails = (row) => row.outcomes.some((outcome) => outcome?.isTrouble);
  const interest = (row) =>
    row.change
      ? directions.indexOf(row.change.direction)
      : directions.length + (differs(row) ? 0 : 2) + (fails(row) ? 0 : 1);

  const body = html("tbody");
  const more = pager("compared", body, ranked(selected, interest), comparedLine, PAGE_SIZE);
  const titles = ["case", ...runs.map(runTitle), ...(data.isHistory ? ["change"] : [])];
  return [
    card("Suites", "", barTable(suites, "suite", [...runs.keys()], state)),
    card(
      "Cases",
      "Those that differ come first. Open a status to see the case in that run.",
      html("table.compared", heads(titles), body),
      more,
    ),
  ];
}

function comparedLine({ id, outcomes, change }) {
  const cell = (outcome, run) => {
    if (!outcome) return html("td.quiet", "not run");
    const href = linkTo({ view: "cases", run, case: id });
    const { mark, message, fallbacks } = outcome;
    const title = message ?? (fallbacks ? `Fell back: ${fallbacks.join(", ")}` : mark);
    return html("td", html(`a.cell.status.${mark}`, { href, title }, markName(mark)));
  };
  const direction = change && statusLabel(CHANGE_TONES[change.direction], change.direction);
  return html(
    "tr",
    rowHead(caseName(id), change && html("small", change.step)),
    outcomes.map(cell),
    data.isHistory && html("td", direction),
  );
}
