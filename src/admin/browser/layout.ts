import type { Problem, View } from '../view/model';
import { type Child, type Described, h } from './dom';
import { badge, count, duration, plural, rate, kindName } from './format';
import { flatten, graph, marks } from './graph';
import { closeDetails } from './keys';
import { ageOf, type State } from './state';

function header(state: State): Described {
  const { view, failure, paused } = state;
  const readiness = view?.ready
    ? badge({ tone: 'good', text: 'Ready' })
    : badge({ tone: 'bad', text: 'Not ready' });
  const age = ageOf(state);
  const freshness = paused || failure || age > 3000 ? `As of ${duration(age)} ago` : 'Live';
  return h(
    'header',
    {},
    h('h1', {}, 'xds-mesh'),
    view && h('span', { class: 'node', title: view.linkerd ? 'Workload' : 'Node id' }, view.nodeId),
    h('span', { role: 'status' }, view && !failure && readiness),
    h('span', { class: 'freshness' }, view && freshness),
    h('button', { class: 'control', onclick: state.togglePause }, paused ? 'Resume' : 'Pause'),
    h(
      'a',
      { href: `${location.origin}${location.pathname.replace(/\/?$/, '/')}config_dump` },
      'config_dump',
    ),
  );
}

function summary({ sources, totals }: View): Described {
  const tile = (label: string, value: string, note?: string): Described =>
    h('div', { class: 'tile' }, h('dt', {}, label), h('dd', {}, h('b', {}, value), note));
  const planes = sources.map(source =>
    h(
      'dd',
      {},
      badge(source.badge),
      h('span', { class: 'title', title: source.name }, source.name),
      source.kind,
    ),
  );
  return h(
    'dl',
    { class: 'summary' },
    h('div', { class: 'tile sources' }, h('dt', {}, 'Control plane'), ...planes),
    tile('Targets', count(totals.targets)),
    tile('Clusters', count(totals.clusters)),
    tile('Endpoints up', count(totals.usableEndpoints), ` of ${count(totals.endpoints)}`),
    tile('Requests a second', totals.rate === undefined ? '–' : rate(totals.rate)),
  );
}

function problems(view: View, state: State): Described {
  const row = ({ badge: mark, subject, message, search }: Problem): Described => {
    const onclick = (): void => state.ask({ search, onlyProblems: false, page: 0 });
    const name = search
      ? h('button', { class: 'link subject', title: 'Find it in the graph', onclick }, subject)
      : h('span', { class: 'subject' }, subject);
    return h('li', { key: subject }, badge(mark), h('p', {}, name, ' ', h('span', {}, message)));
  };
  const rest = view.problemCount - view.problems.length;
  return h(
    'section',
    { class: 'problems', 'aria-label': 'Problems' },
    h(
      'h2',
      { 'aria-live': 'polite' },
      view.problemCount > 0
        ? plural(view.problemCount, 'problem')
        : badge({ tone: 'good', text: 'No problems' }),
    ),
    view.problemCount > 0 &&
      h(
        'ul',
        { tabindex: '0' },
        ...view.problems.map(row),
        rest > 0 && h('li', { key: 'rest' }, `and ${count(rest)} more`),
      ),
  );
}

function toolbar({ page, pages, paths }: View, { query, ask }: State): Described {
  const turn = (text: string, to: number): Described => {
    const isPossible = to >= 0 && to < pages;
    // A button that was truly disabled would drop the focus.
    const onclick = isPossible ? () => ask({ page: to }) : undefined;
    return h('button', { class: 'control', 'aria-disabled': String(!isPossible), onclick }, text);
  };
  return h(
    'div',
    { class: 'toolbar' },
    h('h2', {}, 'Graph'),
    h('input', {
      id: 'search',
      type: 'search',
      maxlength: '500',
      spellcheck: 'false',
      'aria-label': 'Search',
      placeholder: 'Search names and addresses  ( / )',
      oninput: ({ target }) => ask({ search: (target as HTMLInputElement).value, page: 0 }),
    }),
    h(
      'button',
      {
        class: 'control',
        'aria-pressed': String(query.onlyProblems),
        onclick: () => ask({ onlyProblems: !query.onlyProblems, page: 0 }),
      },
      'Only problems',
    ),
    h(
      'span',
      { class: 'paths' },
      plural(paths, 'path'),
      pages > 1 && ` · page ${count(page + 1)} of ${count(pages)}`,
    ),
    pages > 1 && turn('Previous', page - 1),
    pages > 1 && turn('Next', page + 1),
  );
}

function details(view: View, state: State): Child {
  if (!state.query.selected) return undefined;
  const card = flatten(view.cards).find(({ key }) => key === state.query.selected);
  const facts = (card?.facts ?? []).map(([label, value]) =>
    // Each resource's facts open with its type.
    h(
      'div',
      {
        class: /^(Listener|Route|Cluster|Profile|OutboundPolicy|Endpoints)/.test(label)
          ? 'resource'
          : '',
      },
      h('dt', {}, label),
      h('dd', {}, value),
    ),
  );
  return h(
    'aside',
    { 'aria-label': 'Details' },
    h(
      'div',
      { class: 'line' },
      h('h2', {}, card ? kindName(card.kind, view) : 'Details'),
      h('button', { class: 'control', onclick: () => closeDetails(state) }, 'Close'),
    ),
    card ? h('h3', {}, card.title) : h('p', {}, 'What you selected is no longer in view.'),
    card && h('div', { class: 'badges' }, ...marks(card, state)),
    h('dl', {}, ...facts),
  );
}

export function layout(state: State): Child[] {
  const { view, failure } = state;
  const legend =
    '“Set” and “expected” are the shares that the configuration gives, and a line’s width. “Seen” is the share of the last few seconds’ requests. Arrow keys move between cards, and Enter shows details.';
  return [
    header(state),
    failure &&
      h(
        'p',
        { class: 'failure', role: 'alert' },
        h('b', {}, failure),
        view && ' What follows is its last known state.',
        ' Trying again every second.',
      ),
    view &&
      h(
        'main',
        { class: failure ? 'stale' : '' },
        h(
          'div',
          { class: 'content' },
          summary(view),
          problems(view, state),
          h(
            'section',
            { 'aria-label': 'Graph' },
            toolbar(view, state),
            graph(view, state),
            h('p', { class: 'legend' }, legend),
          ),
        ),
        details(view, state),
      ),
  ];
}
