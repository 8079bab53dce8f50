// What the page asks for and is sent. A view has a bounded size, however large the mesh is.

export type Tone = 'good' | 'quiet' | 'warning' | 'bad';

export interface Badge {
  readonly tone: Tone;
  readonly text: string;
}

export interface Query {
  /** Part of a name, a match or an address; or in double quotes, the whole of one. */
  readonly search: string;
  readonly onlyProblems: boolean;
  readonly page: number;
  /** The key of the card whose details are wanted. */
  readonly selected: string;
  /** The key of the cluster whose endpoints are listed at length. */
  readonly expanded: string;
}

export function parseQuery(parameters: URLSearchParams): Query {
  return {
    search: parameters.get('search') ?? '',
    onlyProblems: parameters.get('onlyProblems') === 'true',
    page: Math.max(Math.floor(Number(parameters.get('page'))) || 0, 0),
    selected: parameters.get('selected') ?? '',
    expanded: parameters.get('expanded') ?? '',
  };
}

export type Fact = readonly [label: string, value: string];

export interface Card {
  /** A card keeps its key from one view to the next. */
  readonly key: string;
  readonly kind: 'Listener' | 'Route' | 'Cluster' | 'Endpoint';
  readonly title: string;
  readonly subtitle: string;
  readonly badges: readonly Badge[];
  /** Stands where there is no resource, to keep the columns aligned. */
  readonly placeholder?: boolean;
  readonly ttls?: readonly { readonly label: string; readonly expiresInMs: number }[];
  /** Its share of its parent's requests, from 0 to 1, as configured and as counted. */
  readonly share?: number;
  readonly observed?: number;
  /** Requests a second. */
  readonly rate?: number;
  readonly children?: readonly Card[];
  /** How many of a cluster's endpoints are left out. */
  readonly more?: number;
  /** Only the selected card has these. */
  readonly facts?: readonly Fact[];
}

export interface Problem {
  readonly badge: Badge;
  readonly subject: string;
  readonly message: string;
  /** A search that finds its subject in the graph. */
  readonly search?: string;
}

export interface View {
  readonly nodeId: string;
  /** Set if the page is to use Linkerd's words. */
  readonly linkerd?: boolean;
  readonly ready: boolean;
  /** How long ago the client's state was read. TTLs count from then. */
  readonly ageMs: number;
  readonly sources: readonly { name: string; kind: string; badge: Badge }[];
  readonly totals: Record<'targets' | 'clusters' | 'endpoints' | 'usableEndpoints', number> & {
    rate?: number;
  };
  readonly problems: readonly Problem[];
  readonly problemCount: number;
  readonly cards: readonly Card[];
  /** A path leads from a Listener to one cluster. The counts are of those that match the query. */
  readonly paths: number;
  readonly page: number;
  readonly pages: number;
}
