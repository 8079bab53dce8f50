// The page's state, and the small pieces that all of its sections are written with.
import type { Badge, Query, Tone, View } from '../view/model';
import { type Described, h } from './dom';

/** What the page is drawn from. */
export interface State {
  query: Query;
  /** The last view that arrived, and when it did by `performance.now()`. */
  view?: View;
  receivedAt: number;
  /** Why the last poll failed. */
  failure?: string;
  paused: boolean;
  ask: (change: Partial<Query>) => void;
  togglePause: () => void;
}

export const ageOf = ({ view, receivedAt }: State): number =>
  performance.now() - receivedAt + (view?.ageMs ?? 0);

/** A shape for each tone, so that none rests on colour alone. */
const SIGNS: Record<Tone, string> = { good: '✓', quiet: '○', warning: '▲', bad: '✕' };

const LINKERD_KINDS: Readonly<Record<string, string>> = { Listener: 'Target', Cluster: 'Backend' };

/** What a kind of card is called. */
export const kindName = (kind: string, { linkerd }: View): string =>
  (linkerd && LINKERD_KINDS[kind]) || kind;

export const count = (value: number): string => value.toLocaleString('en');

export const plural = (value: number, noun: string): string =>
  `${count(value)} ${noun}${value === 1 ? '' : 's'}`;

export function percent(share: number): string {
  if (share > 0 && share < 0.01) return '<1%';
  return share > 0.99 && share < 1 ? '>99%' : `${Math.round(share * 100)}%`;
}

export const rate = (value: number): string =>
  value > 0 && value < 10 ? value.toFixed(1) : count(Math.round(value));

export function duration(ms: number): string {
  const seconds = Math.max(Math.ceil(ms / 1000), 0);
  if (seconds < 60) return `${seconds} s`;
  const minutes = Math.floor(seconds / 60);
  return minutes < 60
    ? `${minutes} min ${seconds % 60} s`
    : `${Math.floor(minutes / 60)} h ${minutes % 60} min`;
}

export const badge = ({ tone, text }: Badge): Described =>
  h(`span.badge.${tone}`, h('i', { 'aria-hidden': 'true' }, SIGNS[tone]), text);
