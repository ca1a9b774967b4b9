// Failures by likely cause. `causes.py` groups and orders them.

function failures(selected, { run }) {
  const groups = runs[run].causes.map((cause, at) => ({ ...cause, key: `cause ${at}`, rows: [] }));
  const others = [];
  for (const row of selected) {
    const { cause, findings } = row.outcomes[run];
    if (cause) groups[cause - 1].rows.push(row);
    else if (findings) others.push(row);
  }
  const found = groups.filter((group) => group.rows.length);
  const where = runs.length > 1 ? ` on ${runTitle(runs[run])}` : "";
  if (!found.length && !others.length) {
    const hasFailures = rows.some((row) => row.outcomes[run]?.isTrouble);
    if (hasFailures) return empty(`No failure matches${where}.`);
    const { whyIncomplete } = runs[run];
    const caveat = whyIncomplete && `, but the run is incomplete: ${whyIncomplete}`;
    return empty(`No case failed${where}${caveat}.`);
  }

  const section = (title, size, ...body) =>
    html("section.causes", html("h2", title, where, " ", html("small", size)), body);
  const causeSection = (title, members) => {
    const cases = members.reduce((sum, group) => sum + group.rows.length, 0);
    const size = `${counted(cases, "case")}, ${counted(members.length, "likely cause")}`;
    const render = (group) => causeCard(group, run, found.length === 1);
    return cases > 0 && section(title, size, paged(title, members, render, 40));
  };
  const line = (row) => caseLine(row, run, false);
  return [
    causeSection("New failures", found.filter((group) => group.isNew)),
    others.length > 0 &&
      section(
        "Other cases that fail the gate",
        counted(others.length, "case"),
        html("div.card.flush", paged("others", others, line, 10)),
      ),
    causeSection("Known failures", found.filter((group) => !group.isNew)),
  ];
}

function causeCard({ key, title, rows, isNew }, run, isOpen) {
  const { mark, known } = rows[0].outcomes[run];
  const ops = [...new Set(rows.map((row) => row.op))].sort();
  const culprits = new Set(rows.flatMap((row) => culpritName(row.outcomes[run], run) ?? []));
  const summary = [
    statusLabel(mark),
    html(
      "span.name",
      html("b", withCode(title)),
      ops.length > 3 && html("small", some(ops, 24)), // The title names three.
      html("small", reach(rows, run)),
      culprits.size > 0 && html("small", "Culprit: ", some([...culprits], 5)),
      known && html("small", `Baseline: ${known.reason || "no reason given"}`),
    ),
    html(isNew ? "span.tag.new" : "span.tag", counted(rows.length, "case")),
  ];
  const body = () => paged(key, rows, (row, at) => caseLine(row, run, at === 0), 10);
  return disclosure(key, "cause.card", summary, body, isOpen);
}

/** The dtypes that a group touches, which often point to the kernel at fault. */
function reach(rows, run) {
  const dtypes = (pick) => some(inDtypeOrder(new Set(rows.flatMap(pick))), 10);
  if (rows.every((row) => row.source)) {
    return `${dtypes((row) => row.source)} → ${dtypes((row) => row.target)}`;
  }
  return dtypes((row) => dtypesOf(row, run).filter((dtype) => dtype !== "none"));
}
