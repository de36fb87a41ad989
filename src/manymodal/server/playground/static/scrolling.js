// The view follows a growing reply, until the reader scrolls up.

import { byId } from "./dom.js";

const NEAR_THE_END_PX = 40;

const scroller = byId("scroller");
let isFollowing = true;

export function follow() {
  isFollowing = true;
}

export function startScrolling() {
  let top = 0;
  scroller.onscroll = () => {
    const isAtTheEnd = scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight < NEAR_THE_END_PX;
    isFollowing = isAtTheEnd || (isFollowing && scroller.scrollTop >= top);
    top = scroller.scrollTop;
  };
  // A button that moved while it was pressed would not be clicked.
  const isPressed = () => scroller.querySelector("figcaption button:active");
  const observer = new ResizeObserver(() => isFollowing && !isPressed() && scroller.scrollTo(0, scroller.scrollHeight));
  observer.observe(byId("log"));
  observer.observe(scroller);
}
