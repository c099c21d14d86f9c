// Tables sort by any heading, follow their section's control, and lead from a row to its region or place.
function onPress(element, act) {
  element.addEventListener("click", act);
  element.addEventListener("keydown", (event) => event.key === "Enter" && act(event));
}

function sort(table) {
  const head = table.querySelector("th[aria-sort]"), body = table.tBodies[0];
  if (!head) return;
  const sign = head.ariaSort === "ascending" ? 1 : -1;
  body.append(...all("tr:not(.typical)", body).sort((one, other) => {
    const [a, b] = [one.cells[head.cellIndex], other.cells[head.cellIndex]];
    if (!head.matches(".number")) return sign * a.textContent.localeCompare(b.textContent, "en", { numeric: true });
    if (!a.dataset.number || !b.dataset.number) return !a.dataset.number - !b.dataset.number;
    return sign * (a.dataset.number - b.dataset.number);
  }));
}

function follow(row, adding) {
  const { regions, place, frame } = JSON.parse(row.dataset.target), dock = row.closest(".linked").querySelector(".viewer");
  choose(regions, adding, { row, ...(place.length && { point: place }), ...(frame !== null && { frame }) });
  if (dock?.getBoundingClientRect().top < 0) dock.scrollIntoView();
}

// Each table scrolls within its own box, so the page stays where it is.
function showChosenRows() {
  for (const box of all(".scroll")) {
    const row = all("tr[aria-selected=true]", box).findLast((each) => each.regions.includes(state.regions.at(-1)));
    if (row) box.scrollTop = row.offsetTop - box.clientHeight / 2;
  }
}

function setUpTable(holder) {
  const table = holder.querySelector("table"), heads = all("th", table), rows = all("tbody tr", table);
  const steps = holder.querySelector(":scope > script") && dataOf(holder), linked = all("[data-target]", table);
  let shown;
  heads.forEach((head) => onPress(head, () => {
    const order = head.ariaSort === "ascending" ? "descending" : "ascending";
    heads.forEach((other) => { other.ariaSort = other === head ? order : null; });
    sort(table);
  }));
  for (const row of linked) {
    row.regions = JSON.parse(row.dataset.target).regions;
    onPress(row, (event) => follow(row, event.shiftKey));
  }
  redraws.push(() => {
    for (const row of linked) {
      row.ariaSelected = row === state.row || (row.regions.length > 0 && row.regions.every((each) => state.regions.includes(each)));
    }
    if (!steps || shown === stepOf(holder)) return;
    shown = stepOf(holder);
    rows.forEach((row, place) => steps[shown][place].forEach(([text, number, reason], column) => {
      const cell = row.cells[column];
      cell.textContent = text;
      if ("number" in cell.dataset) cell.dataset.number = number ?? "";
      if (reason) cell.dataset.reason = reason;
      else delete cell.dataset.reason;
    }));
    sort(table);
  });
}
