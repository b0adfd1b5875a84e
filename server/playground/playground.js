// This is the page's entry point. Event handlers change the state in store.js and request a redraw.
// The draw functions below then update the page from that state.

import { drawAttachments, initAttachments } from "./attachments.js";
import { drawComposer, initComposer } from "./composer.js";
import { byId } from "./dom.js";
import { drawErrors } from "./errors.js";
import { onDraw, pauseWhilePressed, requestDraw } from "./frame.js";
import { drawModel, initModel } from "./model.js";
import { initSettings } from "./settings.js";
import { drawSidebar, initSidebar } from "./sidebar.js";
import { drawToolbar, initToolbar } from "./toolbar.js";
import { drawTurns } from "./turns.js";

initSettings();
initSidebar();
initToolbar();
initComposer();
initAttachments();
initModel();

const draws = [drawTurns, drawSidebar, drawToolbar, drawModel, drawErrors, drawComposer, drawAttachments];
for (const draw of draws) onDraw(draw);
pauseWhilePressed(byId("log"));
pauseWhilePressed(byId("chats"));
requestDraw();
