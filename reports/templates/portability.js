// Searching and shortening the portability notes. `portability.html` has them all, for a reader
// without JavaScript.

const NOTES_SHOWN = 20;

const topics = $$("#portability .notes").map((table) => {
  const section = table.parentElement;
  return { section, body: table.tBodies[0], lines: [...table.tBodies[0].rows] };
});

function drawPortability({ q }) {
  const words = wordsOf(q);
  for (const { section, body, lines } of topics) {
    const title = section.querySelector("h2").firstChild.textContent;
    const subjectOf = (line) => line.cells[0].textContent.trim();
    const namesOf = (line) => [subjectOf(line), ...line.dataset.names.split(" ")];
    const matches = (line) => (word) =>
      isInNames(word, namesOf(line), `${title} ${line.textContent}`);
    const found = ranked(
      lines.filter((line) => words.every(matches(line))),
      (line) => closeness(words, subjectOf(line)),
    );
    const share = words.length ? `${number(found.length)} of ` : "";
    section.querySelector("h2 small").textContent = share + counted(lines.length, "row");
    section.querySelector("table").hidden = found.length === 0;
    section.querySelector(".more")?.remove();
    body.replaceChildren();
    const pageSize = isPrinting ? found.length : NOTES_SHOWN;
    section.append(pager(title, body, found, (line) => line, pageSize));
  }
}
