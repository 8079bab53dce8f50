// The graph of cards: drawing it, joining it with edges, and moving through it by keyboard.
import type { Card, View } from '../view/model';
import { type Child, type Described, h, patch } from './dom';
import { ageOf, badge, count, duration, kindName, percent, rate, type State } from './parts';

const COLUMNS = ['Listener', 'Route', 'Cluster', 'Endpoint'];
const HIDDEN = { 'aria-hidden': 'true' };
/** How far below a card's top its edges meet it, which is level with its title. */
const ANCHOR = 18;

const toneOf = ({ badges }: Card): string =>
  ['bad', 'warning'].find(tone => badges.some(each => each.tone === tone)) ?? '';

export const flatten = (cards: readonly Card[] = []): Card[] =>
  cards.flatMap(card => [card, ...flatten(card.children)]);

export function marks(card: Card, state: State): Described[] {
  // A view that is no longer renewed says nothing of what has expired since.
  const age = state.paused || state.failure ? (state.view?.ageMs ?? 0) : ageOf(state);
  return [
    ...card.badges.map(badge),
    ...(card.ttls ?? []).map(({ label, expiresInMs }) =>
      h('span.badge.ttl', `${label} ${duration(expiresInMs - age)}`),
    ),
  ];
}

function shares({ kind, share, observed }: Card): Child {
  if (share === undefined) return undefined;
  const vars = { '--share': String(share), '--observed': String(observed ?? 0) };
  const word = kind === 'Endpoint' ? ' expected' : ' set';
  const seen = observed === undefined ? [] : [h('b', percent(observed)), ' seen'];
  const figures = [h('span.configured', h('b', percent(share)), word), h('span.observed', ...seen)];
  return h('span.shares', { key: 'shares', vars }, h('span.bars', HIDDEN), ...figures);
}

function face(card: Card, state: State): Described {
  const { key, kind, title, subtitle } = card;
  if (card.placeholder) return h('div.card.placeholder', { id: key }, title);
  const isSelected = state.query.selected === key;
  const onclick = (): void => state.ask({ selected: isSelected ? '' : key });
  const own = marks(card, state);
  const caption = h('span.subtitle', { title: subtitle }, subtitle);
  // An endpoint's card has everything on one line, since there are many of them.
  const beside = kind === 'Endpoint' ? [caption, ...own] : [];
  const below = [subtitle && caption, own.length > 0 && h('span.badges', ...own)];
  const speed = !!card.rate && h('span.rate', `${rate(card.rate)}/s`);
  return h(
    `button.card.${kind.toLowerCase()}.${toneOf(card)}`,
    { id: key, 'aria-pressed': String(isSelected), onclick },
    h('span.kind', `${kind} `),
    h('span.line', h('span.title', { title }, title), ...beside, speed),
    ...(kind === 'Endpoint' ? [] : below),
    shares(card),
  );
}

function more({ key, more = 0 }: Card, state: State): Child {
  const isExpanded = state.query.expanded === key;
  if (more === 0 && !isExpanded) return undefined;
  const rest = more > 0 ? ` (search for the other ${count(more)})` : '';
  const onclick = (): void => state.ask({ expanded: isExpanded ? '' : key });
  const text = isExpanded ? `Show fewer${rest}` : `${count(more)} more`;
  const button = h('button.link', { 'aria-expanded': String(isExpanded), onclick }, text);
  return h('li', { key: 'more' }, button);
}

function branch(card: Card, state: State): Described {
  const children = (card.children ?? []).map(child => branch(child, state));
  const list = children.length > 0 && h('ul', ...children, more(card, state));
  return h('li', { key: card.key }, face(card, state), list);
}

export function graph(view: View, state: State): Described {
  if (view.cards.length === 0) {
    const { search, onlyProblems } = state.query;
    const unused = 'No target is in use yet. One appears here with its first call or watch.';
    return h('p.empty', search || onlyProblems ? 'Nothing matches.' : unused);
  }
  const columns = h('div.columns', HIDDEN, ...COLUMNS.map(name => h('span', kindName(name, view))));
  const trees = h('ul.trees', ...view.cards.map(card => branch(card, state)));
  return h('div.scroller', h('div.graph', columns, h('svg', { id: 'edges', ...HIDDEN }), trees));
}

/** Joins each card to its children. A line's width is the configured share. */
export function drawEdges(cards: readonly Card[]): void {
  const canvas = document.getElementById('edges');
  if (!canvas) return;
  const origin = canvas.getBoundingClientRect();
  const boxOf = ({ key }: Card): DOMRect =>
    document.getElementById(key)?.getBoundingClientRect() ?? origin;
  const edges = flatten(cards).flatMap(parent =>
    (parent.children ?? []).map(child => {
      const [from, to] = [boxOf(parent), boxOf(child)];
      const [x1, y1] = [from.right - origin.left, from.top - origin.top + ANCHOR];
      const [x2, y2] = [to.left - origin.left, to.top - origin.top + ANCHOR];
      const middle = (x1 + x2) / 2;
      const isUnused = child.share === 0 || parent.placeholder;
      const isBusy = parent.rate === 0 ? false : (child.observed ?? child.rate);
      const tone = toneOf(child) === 'bad' ? 'bad' : isBusy ? 'busy' : '';
      return h(`path.${tone}.${isUnused ? 'unused' : ''}`, {
        key: child.key,
        d: `M${x1} ${y1}C${middle} ${y1} ${middle} ${y2} ${x2} ${y2}`,
        'stroke-width': String(1.5 + 6 * (child.share ?? 0.1)),
      });
    }),
  );
  patch(canvas, edges);
}

const cardOf = (item: Element | null | undefined): HTMLElement | null | undefined =>
  item?.querySelector<HTMLElement>('button.card');

/** Left and right follow the edges; up and down stay in a column. */
function neighbour(card: HTMLElement, key: string): HTMLElement | null | undefined {
  const item = card.parentElement;
  if (key === 'ArrowRight') return cardOf(item?.querySelector('li'));
  if (key === 'ArrowLeft') return cardOf(item?.parentElement?.closest('li'));
  if (key !== 'ArrowUp' && key !== 'ArrowDown') return undefined;
  const column = [...document.querySelectorAll<HTMLElement>(`.card.${card.classList[1]}`)];
  return column[column.indexOf(card) + (key === 'ArrowUp' ? -1 : 1)];
}

export function onKey(event: KeyboardEvent, state: State): void {
  const { key, target } = event;
  if (event.ctrlKey || event.metaKey || event.altKey || !(target instanceof HTMLElement)) return;
  if (key === 'Escape') return closeDetails(state);
  let next: HTMLElement | null | undefined;
  if (key === '/' && target.id !== 'search') next = document.getElementById('search');
  else if (target.matches('.card')) next = neighbour(target, key);
  if (!next) return;
  event.preventDefault();
  next.focus();
}

export function closeDetails(state: State): void {
  const { selected } = state.query;
  if (!selected) return;
  if (document.activeElement?.closest('aside')) document.getElementById(selected)?.focus();
  state.ask({ selected: '' });
}
