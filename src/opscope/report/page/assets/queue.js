// A page may have dozens of figures. They are drawn one at a time, those in view first, so that
// it can be read and used meanwhile.

// Until then, counted from when the page was opened, drawing holds back its load event.
const EAGER_MS = 1500;

const waiting = new Map();
let timer;

// A figure waits once, with its newest job.
function drawSoon(element, job) {
  if (!waiting.size) timer = setTimeout(drawNext);
  waiting.set(element, job);
  document.body.ariaBusy = true;
}

function drawNext() {
  const isInView = ([element]) => {
    const { top, bottom } = element.getBoundingClientRect();
    return bottom > 0 && top < innerHeight;
  };
  const [element, job] = [...waiting].find(isInView) ?? [...waiting][0];
  waiting.delete(element);
  clearTimeout(timer);
  if (waiting.size) timer = setTimeout(drawNext);
  else document.body.ariaBusy = null;
  job();
}

// For a screenshot or a printer, which do not wait. One figure is drawn however late it is.
function drawUntil(deadlineMs) {
  while (waiting.size) {
    drawNext();
    if (performance.now() > deadlineMs) return;
  }
}
