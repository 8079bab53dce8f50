import type { TargetName } from '../target-name';
import type { Inspected, Inspection } from './listener';

/** How many idle destinations of connections stay warm. Each costs about 7 kB, and a scan fills them all. */
export const MAX_DESTINATIONS = 1000;

/** Where an application asks to connect. */
export interface Dialled {
  /** A name in lower case with no final dot, or an IP address with no brackets. */
  readonly host: string;
  readonly port: number;
  /** It is set if the caller says that this target is in the mesh, which is then asked for it by name. */
  readonly target?: TargetName | undefined;
  /** It is set if the address was dialled, and `host` is the name that the application looked up. */
  readonly address?: string | undefined;
  /** Whether other names have led to `address` too, so that `host` may not be the one that is meant. */
  readonly isShared?: boolean;
  /** It is set if the first bytes are known ahead, as they are for a TLS socket. */
  readonly inspected?: Inspected | undefined;
  /** Whether the host's addresses may keep it outside even if the mesh knows its name. */
  readonly goesByAddress?: boolean;
  /** Looks `host` up as the application would, once at most. It gives nothing if that fails. */
  resolve(): Promise<readonly string[]>;
  /** Whether `resolve` gave nothing because the operator keeps one of the addresses outside. */
  isExcluded?(): boolean;
}

/** Its signal aborts when a wait is to end. Node makes one only as it is read, which costs. */
export type Wait = Pick<AbortController, 'signal'>;

/** What a sidecar would do with a connection, as far as that is known before its first bytes. */
export type Destination =
  /** The mesh would pass it on untouched, so the application may connect for itself. */
  | 'outside'
  | {
      /** It is set if the first bytes must be read before `route` is asked. */
      readonly inspection: Inspection | undefined;
      /** `inspected` is what those filters found. It throws an XdsError if nothing takes that. */
      route(inspected: Inspected): ConnectionRoute;
    };

/** Any problem with a target is found when it is opened. */
export type ConnectionRoute =
  /** Its requests are routed as a dispatcher's to `http://<dialled>/` are. */
  | {
      readonly kind: 'http';
      readonly dialled: string;
      /** It is set if the host of the first request may yet show that the connection is outside. */
      readonly isOutside?: ((authority: string) => boolean) | undefined;
    }
  | { readonly kind: 'outside' }
  /** The target's connection manager has `tcp`, and its first route has the clusters. */
  | { readonly kind: 'tcp'; readonly target: TargetName };
