import type { Card, View } from '../view/model';
import { type Child, type Described, h } from './dom';
import { badge, count, duration, percent, rate, kindName } from './format';
import { ageOf, type State } from './state';

const COLUMNS = ['Listener', 'Route', 'Cluster', 'Endpoint'];

export const toneOf = ({ badges }: Card): string =>
  ['bad', 'warning'].find(tone => badges.some(each => each.tone === tone)) ?? '';

export const flatten = (cards: readonly Card[] = []): Card[] =>
  cards.flatMap(card => [card, ...flatten(card.children)]);

export function marks(card: Card, state: State): Described[] {
  // A view that is no longer renewed says nothing of what has expired since.
  const age = state.paused || state.failure ? (state.view?.ageMs ?? 0) : ageOf(state);
  return [
    ...card.badges.map(badge),
    ...(card.ttls ?? []).map(({ label, expiresInMs }) =>
      h('span', { class: 'badge ttl' }, `${label} ${duration(expiresInMs - age)}`),
    ),
  ];
}

function shares({ kind, share, observed }: Card): Child {
  if (share === undefined) return undefined;
  const vars = { '--share': String(share), '--observed': String(observed ?? 0) };
  return h(
    'span',
    { class: 'shares', vars },
    h('span', { class: 'bars', 'aria-hidden': 'true' }),
    h(
      'span',
      { class: 'configured' },
      h('b', {}, percent(share)),
      kind === 'Endpoint' ? ' expected' : ' set',
    ),
    h(
      'span',
      { class: 'observed' },
      ...(observed === undefined ? [] : [h('b', {}, percent(observed)), ' seen']),
    ),
  );
}

function face(card: Card, state: State): Described {
  const { key, kind, title, subtitle } = card;
  if (card.placeholder) return h('div', { id: key, class: 'card placeholder' }, title);
  const isSelected = state.query.selected === key;
  const isLeaf = kind === 'Endpoint';
  const own = marks(card, state);
  return h(
    'button',
    {
      id: key,
      class: `card ${kind.toLowerCase()} ${toneOf(card)}`,
      'aria-pressed': String(isSelected),
      onclick: () => state.ask({ selected: isSelected ? '' : key }),
    },
    h('span', { class: 'kind' }, `${kind} `),
    h(
      'span',
      { class: 'line' },
      h('span', { class: 'title', title }, title),
      isLeaf && h('span', { class: 'subtitle', title: subtitle }, subtitle),
      ...(isLeaf ? own : []),
      !!card.rate && h('span', { class: 'rate' }, `${rate(card.rate)}/s`),
    ),
    !isLeaf && subtitle && h('span', { class: 'subtitle', title: subtitle }, subtitle),
    !isLeaf && own.length > 0 && h('span', { class: 'badges' }, ...own),
    shares(card),
  );
}

function more({ key, more = 0 }: Card, state: State): Child {
  const isExpanded = state.query.expanded === key;
  if (more === 0 && !isExpanded) return undefined;
  const rest = more > 0 ? ` (search for the other ${count(more)})` : '';
  const onclick = (): void => state.ask({ expanded: isExpanded ? '' : key });
  const text = isExpanded ? `Show fewer${rest}` : `${count(more)} more`;
  return h(
    'li',
    { key: 'more' },
    h('button', { class: 'link', 'aria-expanded': String(isExpanded), onclick }, text),
  );
}

function branch(card: Card, state: State): Described {
  const children = (card.children ?? []).map(child => branch(child, state));
  return h(
    'li',
    { key: card.key },
    face(card, state),
    children.length > 0 && h('ul', {}, ...children, more(card, state)),
  );
}

export function graph(view: View, state: State): Described {
  if (view.cards.length === 0) {
    const { search, onlyProblems } = state.query;
    const unused = 'No target is in use yet. One appears here with its first call or watch.';
    return h('p', { class: 'empty' }, search || onlyProblems ? 'Nothing matches.' : unused);
  }
  return h(
    'div',
    { class: 'scroller' },
    h(
      'div',
      { class: 'graph' },
      h(
        'div',
        { class: 'columns', 'aria-hidden': 'true' },
        ...COLUMNS.map(name => h('span', {}, kindName(name, view))),
      ),
      h('svg', { id: 'edges', 'aria-hidden': 'true' }),
      h('ul', { class: 'trees' }, ...view.cards.map(card => branch(card, state))),
    ),
  );
}
