// Drawing at most once a frame. Code that changes the state calls `requestDraw`.

const painters = [];
let requested = false;
let paused = false;

export function onDraw(painter) {
  painters.push(painter);
}

export function requestDraw() {
  if (requested) return;
  requested = true;
  requestAnimationFrame(() => {
    requested = false;
    if (paused) return;
    for (const painter of painters) painter();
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
