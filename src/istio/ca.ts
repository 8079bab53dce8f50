// Gets the workload's certificate from Istio's certificate authority.
import { type ChannelOptions, status } from '@grpc/grpc-js';
import { parseAs, parseCertificates } from '../resources/tls/pem';
import { describeStatus, ServerChannel, type StreamEnd } from '../rpc/server-channel';
import type { Issuer } from '../security/identity';
import { createRequest } from '../security/identity/request';
import { verify } from '../security/identity/verify';
import { readAltNames } from '../security/peer-names';
import type { Environment } from '../util/environment';
import { messageOf } from '../util/errors';
import { Secret } from '../util/secret';
import { connectionFailure, listSome, quote } from '../util/text';
import { MIB } from '../util/text-file';
import { istio as requests } from '../wire/generated/istio-ca-requests';
import { istio as responses } from '../wire/generated/istio-ca-responses';
import { toStruct } from '../wire/requests';
import { serverConfig } from './istiod';
import type { Pod } from './pod';

const METHOD = '/istio.v1.auth.IstioCertificateService/CreateCertificate';
const CALL_TIMEOUT_MS = 10_000;
/** A renewal is never left until the certificate is about to expire, whatever the variables say. */
const MAX_SHARE = 0.9;
const MIN_SHARE = 0.05;

/** Each is in PEM. */
export interface Credentials {
  readonly chain: Secret;
  readonly key: Secret;
  /** Those that vouch for peers. As in the agent, they are what the authority's answer ends with. */
  readonly roots: Secret;
}

export class CertificateAuthority implements Issuer<Credentials> {
  readonly name: string;
  readonly description: string;
  readonly maxRetryMs = 10_000;
  private readonly path: string;
  private readonly channel: ServerChannel;
  private cancelCall: (() => void) | undefined;

  constructor(
    private readonly pod: Pod,
    options: ChannelOptions,
    private readonly env: Environment,
  ) {
    this.path = `/ns/${pod.namespace}/sa/${pod.serviceAccount}`;
    this.name = `spiffe://${pod.trustDomain}${this.path}`;
    this.description = `Istio's certificate authority at ${pod.ca.address}`;
    const limited = { ...options, 'grpc.max_receive_message_length': 4 * MIB };
    this.channel = new ServerChannel(serverConfig(pod, pod.ca, 'CA_HEADER_'), limited, env);
    // Calls are hours apart, so each has a connection of its own.
    this.channel.retire();
  }

  async issue(): Promise<{ credentials: Credentials; expiresAt: number }> {
    const { certificate, env } = this.pod;
    const { key, csr } = createRequest('URI', this.name);
    const lines = csr.toString('base64').replace(/.{1,64}/g, '$&\n');
    const request = requests.v1.auth.IstioCertificateRequest.encode({
      csr: `-----BEGIN CERTIFICATE REQUEST-----\n${lines}-----END CERTIFICATE REQUEST-----\n`,
      validityDuration: certificate.lifetimeSeconds,
      metadata: toStruct({ CertSigner: env.ISTIO_META_CERT_SIGNER ?? '' }),
    }).finish();
    const answer = await this.call(request);
    const { chain, roots } = readAnswer(answer);
    const own = verify(
      {
        chain: parseAs({ label: 'the answer', text: chain }, parseCertificates).map(
          ({ raw }) => raw,
        ),
      },
      {
        key,
        anchors: parseAs({ label: "the answer's root", text: roots }, parseCertificates),
        otherHolder: der => this.otherHolder(der),
      },
    );
    const credentials = {
      chain: new Secret(own.reveal().cert.toString()),
      key,
      roots: new Secret(roots),
    };
    return { credentials, expiresAt: own.expiresAt };
  }

  renewalDelayMs(remainingMs: number, hasFailed: boolean): number | undefined {
    if (hasFailed) return undefined;
    const { graceRatio, jitter } = this.pod.certificate;
    const share = 1 - graceRatio + jitter * (2 * this.env.random() - 1);
    return remainingMs * Math.min(Math.max(share, MIN_SHARE), MAX_SHARE);
  }

  close(): void {
    this.cancelCall?.();
  }

  /** The authority takes the name from the token, and the trust domain is its own to choose. */
  private otherHolder(certificate: Buffer): string | undefined {
    const ids = readAltNames(certificate).flatMap(({ type, value }) =>
      type === 'URI' ? value : [],
    );
    if (ids.some(id => id.replace(/^spiffe:\/\/[^/]+/, '') === this.path)) return undefined;
    const found = listSome(ids, quote) || 'no SPIFFE ID';
    return `${found}. Check that POD_NAMESPACE and SERVICE_ACCOUNT are the pod's own`;
  }

  private call(request: Uint8Array): Promise<Buffer> {
    return new Promise((resolve, reject) => {
      let answer: Buffer | undefined;
      const stream = this.channel.open(METHOD, {
        opened: () => {
          stream.write(request);
          stream.halfClose();
          stream.read();
        },
        received: bytes => {
          answer ??= bytes;
          stream.read();
        },
        ended: end => {
          timer.cancel();
          this.cancelCall = undefined;
          if (answer && end.code === status.OK) resolve(answer);
          else reject(new Error(this.describe(end)));
        },
      });
      const timer = this.env.clock.after(CALL_TIMEOUT_MS, () =>
        stream.abandon(`no answer within ${CALL_TIMEOUT_MS / 1000} s`),
      );
      this.cancelCall = () => stream.abandon('the client is closed');
    });
  }

  private describe(end: StreamEnd): string {
    const problem = end.connected
      ? `${this.description} answered with ${describeStatus(end)}`
      : `${this.description} is unreachable: ${connectionFailure(end.details)}`;
    const advice = this.channel.config.advise?.(end);
    return advice ? `${problem}. ${advice}` : problem;
  }
}

/** Any entry may hold several certificates. The last holds every root of the mesh. */
function readAnswer(answer: Buffer): { chain: string; roots: string } {
  let entries: string[];
  try {
    entries = responses.v1.auth.IstioCertificateResponse.decode(answer).certChain;
  } catch (cause) {
    throw new Error(`the answer cannot be decoded (${messageOf(cause)})`, { cause });
  }
  const roots = entries.at(-1);
  if (!roots || entries.length < 2) throw new Error('the answer lacks a certificate or its root');
  return { chain: entries.slice(0, -1).join('\n'), roots };
}
