import type { State } from './state';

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
