import type { Query, View } from '../view/model';

/** What the page is drawn from. */
export interface State {
  query: Query;
  /** The last that arrived, and when by `performance.now()`. */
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
