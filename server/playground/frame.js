// This module redraws the page at most once per animation frame. Code that changes the state calls
// `requestDraw`, and every function that was registered with `onDraw` then runs in the next frame.

const drawFunctions = [];
let requested = false;
let paused = false;

export function onDraw(draw) {
  drawFunctions.push(draw);
}

export function requestDraw() {
  if (requested) return;
  requested = true;
  requestAnimationFrame(() => {
    requested = false;
    if (paused) return;
    for (const draw of drawFunctions) draw();
  });
}

// A click is lost if its button moves between press and release, so nothing is drawn meanwhile.
export function pauseWhilePressed(element) {
  element.addEventListener("pointerdown", (event) => {
    if (event.button === 0) paused = true;
  });
  for (const release of ["pointerup", "pointercancel", "contextmenu", "blur"]) {
    window.addEventListener(release, () => {
      paused = false;
      requestDraw();
    });
  }
}
