// A client's TLS handshake, and why it failed, in words that say what to check.
import { isIP, type Socket } from 'node:net';
import {
  connect,
  type ConnectionOptions,
  type DetailedPeerCertificate,
  type TLSSocket,
} from 'node:tls';
import type { CommonTls, ExpectedServer } from '../resources/model/tls';
import { messageOf, XdsError } from '../util/errors';
import type { TlsMaterial } from './certificates';
import { checkServerNames } from './peer-names';

type Material = Pick<TlsMaterial, 'context'> & Partial<TlsMaterial>;

/** The first words of a failure's message, which are all that grpc-js lets us know it by. */
export const HANDSHAKE_FAILED = 'TLS handshake failed: ';

const UNTRUSTED = /^(UNABLE_TO_(GET|VERIFY)|SELF_SIGNED|DEPTH_ZERO|CERT_SIGNATURE|CERT_UNTRUSTED)/;
const NOT_TLS = /WRONG_VERSION_NUMBER|PACKET_LENGTH_TOO_LONG|UNKNOWN_PROTOCOL/;

/** The options for one connection, to `address` or else to the host that Node is given. */
export function clientOptions(
  material: Material,
  expected: ExpectedServer,
  address?: string,
): ConnectionOptions {
  return {
    secureContext: material.context,
    // SNI cannot be an address (RFC 6066, 3). Empty also stops Node from choosing a name.
    servername: isIP(expected.serverName) ? '' : expected.serverName,
    // This is explicit so that NODE_TLS_REJECT_UNAUTHORIZED cannot turn it off.
    rejectUnauthorized: !expected.isAnyone,
    checkServerIdentity: (host, peer) => {
      try {
        return (
          material.checkPeer?.(peer as DetailedPeerCertificate) ??
          checkServerNames(peer.raw, expected, material, address ?? host)
        );
      } catch (error) {
        return new Error(`the peer's certificate could not be read (${messageOf(error)})`);
      }
    },
  };
}

/** The cluster's own list, by which a sidecar tells mesh traffic, and gRPC's HTTP/2. */
export function alpnForGrpc({ alpn }: Pick<CommonTls, 'alpn'>): string[] {
  return [...new Set([...alpn.filter(name => !name.startsWith('http/')), 'h2'])];
}

/** It offers no session to resume, as Node would then skip the checks. */
export function handshake(
  socket: Socket,
  material: Material,
  expected: ExpectedServer,
  alpn: readonly string[],
): Promise<TLSSocket> {
  return new Promise((resolve, reject) => {
    const secured = connect({
      ...clientOptions(material, expected, socket.remoteAddress),
      socket,
      ALPNProtocols: [...alpn],
    });
    let failure: Error | undefined;
    // Callers must not go on inside the handshake's own callback. Node frees the TLS state that is
    // in use there, and crashes, if both sockets are then destroyed.
    const settle = (error?: Error): void => {
      failure ??= error;
      setImmediate(() => (failure ? reject(failure) : resolve(secured)));
    };
    secured.once('secureConnect', () => settle());
    // This listener stays, for an error that comes before HTTP has begun to listen.
    secured.on('error', settle);
    secured.once('close', () => settle(new Error('the connection closed')));
  });
}

/** @param hasCertificate Whether we had a certificate to present. */
export function handshakeError(cause: unknown, hasCertificate: boolean, preface = ''): XdsError {
  const problem = HANDSHAKE_FAILED + preface + describeFailure(cause, hasCertificate);
  return new XdsError('HANDSHAKE_FAILED', problem, { cause });
}

/**
 * In TLS 1.3 our side of the handshake is over before the server has judged our certificate. This
 * returns the refusal, if that is what a later error on the socket tells of.
 */
export function lateRefusal(cause: Error, hasCertificate: boolean): XdsError | undefined {
  const isAlert = describeAlert(cause.message, hasCertificate) !== undefined;
  return isAlert ? handshakeError(cause, hasCertificate) : undefined;
}

/** Guesses why a server hung up without saying. */
export function likelyRefusal(hasCertificate: boolean): string {
  return hasCertificate
    ? 'it may have refused our client certificate'
    : 'it may require a client certificate, and the cluster configures none';
}

function describeFailure(error: unknown, hasCertificate: boolean): string {
  const { code = '', reason } = error as { code?: string; reason?: string };
  const text = messageOf(error);
  const subject = "the server's certificate";
  if (UNTRUSTED.test(code)) return `${subject} is not from a trusted CA (${text})`;
  if (code === 'CERT_HAS_EXPIRED') return `${subject}, or its CA's, has expired`;
  if (code === 'CERT_NOT_YET_VALID') return `${subject}, or its CA's, is not valid yet`;
  if (NOT_TLS.test(code)) return 'the server did not answer in TLS; it may be serving plaintext';
  if (code === 'ECONNRESET' || code === 'EPIPE') {
    return `the server hung up; it may be serving plaintext, or ${likelyRefusal(hasCertificate)}`;
  }
  return describeAlert(text, hasCertificate) ?? reason ?? text;
}

function describeAlert(text: string, hasCertificate: boolean): string | undefined {
  const alert = /(?:tlsv1\d?|sslv3|ssl\/tls) alert ([a-z ]+)/.exec(text)?.[1];
  if (!alert) return undefined;
  const said = `TLS alert "${alert}"`;
  const sent = `the server sent the ${said}`;
  if (alert === 'handshake failure') return `${sent}; ${likelyRefusal(hasCertificate)}`;
  if (!/certificate|unknown ca|access denied|decrypt error/.test(alert)) return sent;
  return hasCertificate
    ? `the server refused our client certificate (${said})`
    : `the server requires a client certificate, and the cluster configures none (${said})`;
}
