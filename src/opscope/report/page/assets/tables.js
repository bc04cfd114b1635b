// Folding, sorting, searching and selecting in the tables, which arrive as HTML.

function enliven(table) {
  const body = table.tBodies[0];
  const { roots, nodes } = treeOf(body.rows);
  const scroller = table.parentElement;
  const hasNames = nodes.some((node) => node.name);
  let shownWords = focus.words;

  // While searching, a row shows if it or one below it matches.
  function showRows(level, isVisible) {
    const isSearch = hasNames && focus.words.length > 0;
    let isAnyShown = false;
    for (const node of level) {
      const holdsMatch = showRows(node.children, isVisible && node.isOpen());
      node.row.hidden = !(isSearch ? holdsMatch || matchesSearch(node.text) : isVisible);
      isAnyShown ||= !node.row.hidden;
    }
    return isAnyShown;
  }

  function sortBy(header) {
    const isNumber = header.classList.contains("n");
    const turns = isNumber ? ["descending", "ascending"] : ["ascending", "descending"];
    const order = turns[turns.indexOf(header.ariaSort) + 1] ?? null;
    for (const other of table.tHead.rows[0].cells) other.ariaSort = other === header ? order : null;
    const sign = order === "ascending" ? 1 : -1;
    const cell = (node) => node.row.cells[header.cellIndex];
    const value = (node) => Number(cell(node).dataset.v ?? sign * Number.MAX_VALUE);
    const compare = isNumber
      ? (a, b) => value(a) - value(b)
      : (a, b) => cell(a).textContent.localeCompare(cell(b).textContent, "en", { numeric: true });
    (function place(level) {
      for (const node of order ? [...level].sort((a, b) => sign * compare(a, b)) : level) {
        body.append(node.row);
        place(node.children);
      }
    })(roots);
  }

  table.addEventListener("click", (event) => {
    const header = event.target.closest("th");
    if (header) sortBy(header);
    if (event.target.matches("button.fold")) {
      event.target.ariaExpanded = event.target.ariaExpanded !== "true";
      showRows(roots, true);
    }
  });

  // The arrows move among the rows in view, and open and close them.
  body.addEventListener("keydown", (event) => {
    const node = nodes.find(({ row }) => row === event.target);
    if (!node || !event.key.startsWith("Arrow") || event.altKey) return;
    event.preventDefault();
    const step = { ArrowUp: -1, ArrowDown: 1 }[event.key];
    const rows = [...body.querySelectorAll("tr[tabindex]:not([hidden])")];
    if (step) rows[rows.indexOf(node.row) + step]?.focus();
    else if (node.isOpen() === (event.key === "ArrowLeft")) node.fold?.click();
  });

  follow(() => {
    const names = nodes.map((node) => node.name);
    const lit = !focus.name ? null : names.includes(focus.name) ? new Set([focus.name]) : spotlight(names);
    for (const node of nodes) node.row.classList.toggle("selected", Boolean(lit?.has(node.name)));
    const first = nodes.find((node) => lit?.has(node.name));
    for (let above = first?.parent; above; above = above.parent) above.fold.ariaExpanded = true;
    if (first || shownWords !== focus.words) showRows(roots, true);
    shownWords = focus.words;
    if (first && !table.contains(document.activeElement)) scrollWithin(scroller, first.row);
  });

  const worst = table.querySelector("tr.bad");
  if (worst) scrollWithin(scroller, worst);
}

function treeOf(rows) {
  const roots = [];
  const above = [];
  const nodes = [...rows].map((row) => {
    const depth = Number(row.dataset.depth);
    while (above.length && above.at(-1).depth >= depth) above.pop();
    const fold = row.querySelector("button.fold");
    const { name } = row.dataset;
    const words = [...row.querySelectorAll("td:not(.n)")].map((cell) => cell.textContent);
    const node = { row, depth, fold, name, text: [name, ...words].join(" "), children: [] };
    node.parent = above.at(-1);
    node.isOpen = () => fold?.ariaExpanded === "true";
    (node.parent?.children ?? roots).push(node);
    above.push(node);
    return node;
  });
  return { roots, nodes };
}

// Unlike scrollIntoView, this leaves the page where it is.
function scrollWithin(scroller, row) {
  const top = row.offsetTop - scroller.scrollTop;
  if (top < 2 * row.offsetHeight || top > scroller.clientHeight - row.offsetHeight) {
    scroller.scrollTop = row.offsetTop - scroller.clientHeight / 3;
  }
}
