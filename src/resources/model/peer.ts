import type { Socket } from 'node:net';
import type { XdsError } from '../../util/errors';

/** Our own certificate, where it is issued to us while we run. */
export interface IssuedCertificate {
  /** Whether the first attempt to get one is over, or has been waited for long enough. */
  readonly isSettled: boolean;
  /** Resolves once `isSettled`. */
  settled(): Promise<void>;
  /** The same object until it is renewed, or why there is none. */
  current(): object | XdsError;
  /** Calls `listener` on any change of the above, until the returned function is called. */
  onChange(listener: () => void): () => void;
}

/** An endpoint for which discovery gave an identity. There is no way to it but mutual TLS. */
export interface MeshedPeer {
  /** Equal exactly when a connection made to one will do for the other. */
  readonly key: string;
  /** The name that its certificate must have. */
  readonly identity: string;
  /** What to dial, which may be another port than the endpoint's. */
  readonly address: string;
  readonly certificate: IssuedCertificate;
  /**
   * Makes a new socket ready for `protocol`, or with none for opaque bytes. If it rejects with an
   * XdsError, the caller ends the socket.
   */
  secure(socket: Socket, protocol: 'http1' | 'http2' | undefined): Promise<Socket>;
}
