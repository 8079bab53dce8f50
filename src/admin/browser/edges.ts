import type { Card } from '../view/model';
import { h, patch } from './dom';
import { flatten, toneOf } from './graph';

/** How far below a card's top its edges meet it: level with its title. */
const ANCHOR = 18;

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
      return h('path', {
        key: child.key,
        d: `M${x1} ${y1}C${middle} ${y1} ${middle} ${y2} ${x2} ${y2}`,
        class: `${toneOf(child) === 'bad' ? 'bad' : isBusy ? 'busy' : ''} ${isUnused ? 'unused' : ''}`,
        'stroke-width': String(1.5 + 6 * (child.share ?? 0.1)),
      });
    }),
  );
  patch(canvas, edges);
}
