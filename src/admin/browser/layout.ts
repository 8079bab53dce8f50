import type { View } from '../view/model';
import { type Child, type Described, h } from './dom';
import { closeDetails, flatten, graph, marks } from './graph';
import { ageOf, badge, count, duration, kindName, plural, rate, type State } from './parts';

const LEGEND =
  '“Set” and “expected” are the shares that the configuration gives, and a line’s width. “Seen” is the share of the last few seconds’ requests. Arrow keys move between cards, and Enter shows details.';
/** In the details, each resource's facts open with its type. */
const RESOURCE_LABEL = /^(Listener|Route|Cluster|Profile|OutboundPolicy|Endpoints)/;

function header(state: State): Described {
  const { view, failure, paused } = state;
  const readiness = view?.ready
    ? badge({ tone: 'good', text: 'Ready' })
    : badge({ tone: 'bad', text: 'Not ready' });
  const age = ageOf(state);
  const freshness = paused || failure || age > 3000 ? `As of ${duration(age)} ago` : 'Live';
  const href = `${location.origin}${location.pathname.replace(/\/?$/, '/')}config_dump`;
  return h(
    'header',
    h('h1', 'xds-mesh'),
    view && h('span.node', { title: view.linkerd ? 'Workload' : 'Node id' }, view.nodeId),
    h('span', { role: 'status' }, view && !failure && readiness),
    h('span.freshness', view && freshness),
    h('button.control', { onclick: state.togglePause }, paused ? 'Resume' : 'Pause'),
    h('a', { href }, 'config_dump'),
  );
}

function summary({ sources, totals }: View): Described {
  const tile = (label: string, value: string, note?: string): Described =>
    h('div.tile', h('dt', label), h('dd', h('b', value), note));
  const planes = sources.map(({ name, kind, badge: mark }) =>
    h('dd', badge(mark), h('span.title', { title: name }, name), kind),
  );
  return h(
    'dl.summary',
    h('div.tile.sources', h('dt', 'Control plane'), ...planes),
    tile('Targets', count(totals.targets)),
    tile('Clusters', count(totals.clusters)),
    tile('Endpoints up', count(totals.usableEndpoints), ` of ${count(totals.endpoints)}`),
    tile('Requests a second', totals.rate === undefined ? '–' : rate(totals.rate)),
  );
}

function problemList({ problems, problemCount }: View, state: State): Described {
  const rows = problems.map(({ badge: mark, subject, message, search }) => {
    const onclick = (): void => state.ask({ search, onlyProblems: false, page: 0 });
    const name = search
      ? h('button.link.subject', { title: 'Find it in the graph', onclick }, subject)
      : h('span.subject', subject);
    return h('li', { key: subject }, badge(mark), h('p', name, ' ', h('span', message)));
  });
  const rest = problemCount - problems.length;
  if (rest > 0) rows.push(h('li', { key: 'rest' }, `and ${count(rest)} more`));
  const allClear = badge({ tone: 'good', text: 'No problems' });
  return h(
    'section.problems',
    { 'aria-label': 'Problems' },
    h('h2', { 'aria-live': 'polite' }, problemCount ? plural(problemCount, 'problem') : allClear),
    problemCount > 0 && h('ul', { tabindex: '0' }, ...rows),
  );
}

function toolbar({ page, pages, paths }: View, { query, ask }: State): Described {
  const turn = (text: string, to: number): Described => {
    const isPossible = to >= 0 && to < pages;
    // A button that was truly disabled would drop the focus.
    const onclick = isPossible ? () => ask({ page: to }) : undefined;
    return h('button.control', { 'aria-disabled': String(!isPossible), onclick }, text);
  };
  const onclick = (): void => ask({ onlyProblems: !query.onlyProblems, page: 0 });
  const position = pages > 1 && ` · page ${count(page + 1)} of ${count(pages)}`;
  return h(
    'div.toolbar',
    h('h2', 'Graph'),
    h('input', {
      id: 'search',
      type: 'search',
      maxlength: '500',
      spellcheck: 'false',
      'aria-label': 'Search',
      placeholder: 'Search names and addresses  ( / )',
      oninput: ({ target }: Event) => ask({ search: (target as HTMLInputElement).value, page: 0 }),
    }),
    h('button.control', { 'aria-pressed': String(query.onlyProblems), onclick }, 'Only problems'),
    h('span.paths', plural(paths, 'path'), position),
    pages > 1 && turn('Previous', page - 1),
    pages > 1 && turn('Next', page + 1),
  );
}

function details(view: View, state: State): Child {
  if (!state.query.selected) return undefined;
  const card = flatten(view.cards).find(({ key }) => key === state.query.selected);
  const facts = (card?.facts ?? []).map(([label, value]) =>
    h(RESOURCE_LABEL.test(label) ? 'div.resource' : 'div', h('dt', label), h('dd', value)),
  );
  const close = h('button.control', { onclick: () => closeDetails(state) }, 'Close');
  return h(
    'aside',
    { 'aria-label': 'Details' },
    h('div.line', h('h2', card ? kindName(card.kind, view) : 'Details'), close),
    card ? h('h3', card.title) : h('p', 'What you selected is no longer in view.'),
    card && h('div.badges', ...marks(card, state)),
    h('dl', ...facts),
  );
}

function main(view: View, state: State): Described {
  const parts = [toolbar(view, state), graph(view, state), h('p.legend', LEGEND)];
  const section = h('section', { 'aria-label': 'Graph' }, ...parts);
  const content = h('div.content', summary(view), problemList(view, state), section);
  return h(state.failure ? 'main.stale' : 'main', content, details(view, state));
}

export function layout(state: State): Child[] {
  const { view, failure } = state;
  const notes = [view && ' What follows is its last known state.', ' Trying again every second.'];
  const alert = failure && h('p.failure', { role: 'alert' }, h('b', failure), ...notes);
  return [header(state), alert, view && main(view, state)];
}
