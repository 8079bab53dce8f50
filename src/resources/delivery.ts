// The contract between a source, which moves bytes, and the store, which knows what they mean.
import type { Timer } from '../util/clock';
import type { XdsError } from '../util/errors';

/** The name that subscribes to every resource of a type. */
export const WILDCARD = '*';

/** Somewhere that resources come from. */
export interface Source {
  /** For messages: who we asked. */
  readonly description: string;
  /** Of an ADS server. */
  readonly uri?: string;
  /** Starts serving one resource type. */
  attach(inbox: Inbox): Feed;
  close(): void;
}

/** The source's side of one resource type. */
export interface Feed {
  /** Whether subscribing always makes the server send the resource, even one it sent before. */
  readonly answersEverySubscription: boolean;
  /** `name` may be the wildcard. The inbox already shows the change. */
  subscribe(name: string): void;
  unsubscribe(name: string): void;
  /** We let a resource go, so our version no longer describes what we hold. */
  lapsed(): void;
  /** The server believes that we hold `name`, and we do not. */
  refetch(name: string): void;
  /** Leaves a name and asks for it again, for a server that sends only what is newly named. */
  rejoin?(name: string): void;
  /**
   * For a source that renews TTLs by asking. If it is asking now, later than it meant to, it calls
   * back once it has the outcome. Otherwise it returns nothing.
   */
  afterLateRenewal?(callback: () => void): Timer | undefined;
  /**
   * Calls back once the server is known to have been able to speak for the last `forMs`, so that its
   * silence about a resource means something. Without this, it always does.
   */
  whenResponsive?(forMs: number, callback: () => void): Timer | undefined;
}

/** The store's side of one resource type. */
export interface Inbox {
  readonly typeUrl: string;
  /** Of the last response that was accepted whole. */
  readonly version: string;
  readonly wildcard: boolean;
  /** Whether anything at all is subscribed. */
  readonly wanted: boolean;
  /** The names subscribed to, besides the wildcard. */
  names(): string[];
  /** Whether `name` is among those. */
  isNamed(name: string): boolean;
  /** Whether the server has yet to say anything of some name. */
  awaitsAny(): boolean;
  /** Whether some value lasts only for as long as it is renewed. */
  holdsExpiring(): boolean;
  /** Whether anything would suffer from the server's silence: a value is lacking, or has a TTL. */
  needsServer(): boolean;
  /** Whether we want a resource, and have neither a value for it nor the server's last word. */
  lacks(name: string): boolean;
  /** The version of every resource that we hold. */
  heldVersions(): Map<string, string>;
  /** The server is told which version we hold, so from now on its silence means that it agrees. */
  trust(name: string): void;
  /** The server must send `name` again; if it does not, it no longer has it. */
  doubt(name: string): void;
  /** Every current subscription has been sent on a connected stream. */
  requested(): void;
  /** Takes in a response, pausing after each resource. Returns the text of a NACK, if any. */
  apply(update: Update): Generator<void, string | undefined>;
  /** A new stream is open. What is asked for on it waits for an answer, whatever failed before. */
  opened(): void;
  connected(): void;
  /** Without an error, the stream ended normally and another will follow. */
  disconnected(error?: XdsError): void;
}

/** One response. */
export interface Update {
  /** False for a Delta response, which lists changes only. */
  readonly stateOfTheWorld: boolean;
  readonly version: string;
  readonly resources: DeliveredList;
  readonly removed: readonly string[];
  readonly errors: readonly ReportedError[];
}

/** An Error stands for an entry that could not be read at all. */
export interface DeliveredList extends Iterable<Delivered | Error> {
  /**
   * The same list, for a State-of-the-World response, most of which repeats the one before. Each
   * resource of the type that comes without a wrapper is first offered to `holder`. A number stands
   * for that many in a row that it took; any at the end may go uncounted.
   */
  without?(typeUrl: string, holder: RepeatHolder): Iterable<Delivered | Error | number>;
}

export interface RepeatHolder {
  /** Both are Latin-1 and must not be kept. `name` is a guess, which only equal bytes confirm. */
  takeRepeat(name: string, bytes: string): boolean;
}

export interface Delivered {
  /** Empty if only the body can tell. */
  readonly name: string;
  readonly aliases: readonly string[];
  readonly version: string;
  readonly ttlMs: number | undefined;
  /** Why its JSON could not be turned into bytes. The body is then empty. */
  readonly invalid?: Error;
  /** Unset for a heartbeat. */
  readonly body: { readonly typeUrl: string; readonly bytes: Buffer } | undefined;
}

/** The server's reason for not sending a resource (gRFC A88). */
export interface ReportedError {
  readonly name: string;
  /** A gRPC status code. */
  readonly code: number;
  readonly message: string;
}
