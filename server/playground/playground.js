// The page's entry point. Handlers change the state in store.js, and the painters below draw it.

import { drawComposer, startComposer } from "./composer.js";
import { byId } from "./dom.js";
import { drawErrors } from "./errors.js";
import { onDraw, pauseWhilePressed, requestDraw } from "./frame.js";
import { drawModel, startModel } from "./model.js";
import { startSettings } from "./settings.js";
import { drawSidebar, startSidebar } from "./sidebar.js";
import { drawToolbar, startToolbar } from "./toolbar.js";
import { drawTurns } from "./turns.js";

startSettings();
startSidebar();
startToolbar();
startComposer();
startModel();

for (const painter of [drawTurns, drawSidebar, drawToolbar, drawModel, drawErrors, drawComposer]) onDraw(painter);
pauseWhilePressed(byId("log"));
pauseWhilePressed(byId("chats"));
requestDraw();
