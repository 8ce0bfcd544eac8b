// Filters and paginates the examples. Cells use textContent, so markup is never parsed.
const PAGE_SIZE = 50;
const [type, result, search, count, more, data] =
  ["type", "result", "search", "count", "more", "data"].map((id) => document.getElementById(id));
const body = document.querySelector("#examples tbody");
const [examples, thumbnailEntries] = JSON.parse(data.textContent);
const thumbnails = new Map(thumbnailEntries);
let matches = [];

function appendPage() {
  for (const example of matches.slice(body.rows.length, body.rows.length + PAGE_SIZE)) {
    const row = body.insertRow();
    row.className = example[6];
    for (const cell of example) {
      row.insertCell().textContent = typeof cell === "number" ? `${Math.round(100 * cell)}%` : cell;
    }
    const src = thumbnails.get(example[0]);
    if (src) row.cells[0].prepend(Object.assign(new Image(), { src, alt: "" }));
  }
  count.textContent = `${body.rows.length} of ${matches.length} shown`;
  more.hidden = body.rows.length === matches.length;
}

function applyFilters() {
  const query = search.value.toLowerCase();
  matches = examples.filter((example) =>
    (!type.value || example[2] === type.value) &&
    (!result.value || example[6] === result.value) &&
    example.slice(0, 5).some((cell) => cell.toLowerCase().includes(query)));
  body.replaceChildren();
  appendPage();
}

for (const control of [type, result, search]) control.addEventListener("input", applyFilters);
more.addEventListener("click", appendPage);
applyFilters();
