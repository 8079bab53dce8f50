/** Opening a connection costs about 0.1 ms, so a large cluster's are spread over several turns. */
const PER_TURN = 64;

interface Paced {
  open(): void;
}

let waiting: Paced[] = [];
let done = 0;
let budget = PER_TURN;

/**
 * Calls `open` now if this turn of the event loop has room for it, and otherwise in a later one.
 */
export function pace(item: Paced): void {
  if (budget === PER_TURN) setImmediate(nextTurn);
  if (budget-- > 0) item.open();
  else waiting.push(item);
}

function nextTurn(): void {
  const batch = waiting.slice(done, (done += PER_TURN));
  if (done >= waiting.length) [waiting, done] = [[], 0];
  budget = PER_TURN - batch.length;
  if (batch.length > 0) setImmediate(nextTurn);
  for (const item of batch) item.open();
}
