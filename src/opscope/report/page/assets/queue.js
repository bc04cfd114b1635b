// A page may have dozens of figures. They are drawn one at a time, those in view first, so that
// it can be read and used meanwhile.

const waiting = new Map();

// A figure waits once, with its newest job.
function drawSoon(element, job) {
  if (!waiting.size) setTimeout(drawNext);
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
  if (waiting.size) setTimeout(drawNext);
  else document.body.ariaBusy = null;
  job();
}
