// The page's script: polls for a view, and draws it.
import { parseQuery, type Query, type View } from '../view/model';
import { patch } from './dom';
import { drawEdges, onKey } from './graph';
import { layout } from './layout';
import type { State } from './parts';

const POLL_MS = 1000;
const TIMEOUT_MS = 5000;

/** The address holds the query, so that a reload or a shared link shows the same. */
const savedQuery = (): Query => parseQuery(new URLSearchParams(location.hash.slice(1)));

const encode = (query: Query): string =>
  new URLSearchParams(
    Object.entries(query).flatMap(([name, value]) => (value ? [[name, String(value)]] : [])),
  ).toString();

const state: State = {
  query: savedQuery(),
  receivedAt: 0,
  paused: false,
  ask(change) {
    state.query = { ...state.query, ...change };
    history.replaceState(null, '', `#${encode(state.query)}`);
    render();
    void poll();
  },
  togglePause() {
    state.paused = !state.paused;
    render();
  },
};

function render(): void {
  const { activeElement } = document;
  patch(document.body, layout(state));
  // An element that is moved loses the focus.
  if (activeElement instanceof HTMLElement && activeElement !== document.activeElement) {
    activeElement.focus({ preventScroll: true });
  }
  const search = document.querySelector('input');
  if (search && search.value !== state.query.search) search.value = state.query.search;
  drawEdges(state.view?.cards ?? []);
  const { view, failure } = state;
  const mark = failure ? '(no answer) ' : view?.problemCount ? `(${view.problemCount}) ` : '';
  document.title = `${mark}${view ? `${view.nodeId} · ` : ''}xds-mesh`;
}

/** Gives a view, or else the reason why there is none. */
async function fetchView(query: Query): Promise<View | string> {
  try {
    // The page's own path is the one address that is sure to reach the handler.
    const url = `${location.origin}${location.pathname}?view&${encode(query)}`;
    const response = await fetch(url, { signal: AbortSignal.timeout(TIMEOUT_MS) });
    const type = response.headers.get('content-type') ?? '';
    if (response.ok && type.startsWith('application/json')) return (await response.json()) as View;
    const reason = type.startsWith('text/plain')
      ? (await response.text()).trim().slice(0, 500)
      : 'no view';
    return `The process answered with status ${response.status}: ${reason.replace(/\.?$/, '.')}`;
  } catch {
    return 'The process is not answering.';
  }
}

let isPolling = false;

/** Keeps one request in flight at most, however fast the query changes. */
async function poll(): Promise<void> {
  if (isPolling) return;
  isPolling = true;
  const { query } = state;
  const answer = await fetchView(query);
  isPolling = false;
  if (query !== state.query) return poll();
  if (typeof answer === 'string') state.failure = answer;
  else Object.assign(state, { view: answer, receivedAt: performance.now(), failure: undefined });
  render();
}

function tick(): void {
  if (document.hidden) return;
  render();
  if (!state.paused) void poll();
}

addEventListener('keydown', event => onKey(event, state));
addEventListener('resize', render);
addEventListener('hashchange', () => state.ask(savedQuery()));
document.addEventListener('visibilitychange', tick);
setInterval(tick, POLL_MS);
render();
void poll();
