// A certificate signing request (RFC 2986). It is a few fixed fields, which are written here because
// a library for them would cost every process 14 MB and a tenth of a second.
import { generateKeyPairSync, sign } from 'node:crypto';
import { Secret } from '../../util/secret';

export interface SigningRequest {
  /** The key is in PEM. */
  readonly key: Secret;
  /** The request is in DER. */
  readonly csr: Buffer;
}

const INTEGER = 0x02;
const BIT_STRING = 0x03;
const OCTET_STRING = 0x04;
const UTF8_STRING = 0x0c;
const SEQUENCE = 0x30;
const SET = 0x31;
const ATTRIBUTES = 0xa0;
const NAME_TAGS = { DNS: 0x82, URI: 0x86 };

const oid = (hex: string): Buffer => der(0x06, Buffer.from(hex, 'hex'));
const COMMON_NAME = oid('550403');
const SUBJECT_ALT_NAME = oid('551d11');
const EXTENSION_REQUEST = oid('2a864886f70d01090e');
const ECDSA_WITH_SHA256 = oid('2a8648ce3d040302');
/** The longest common name that RFC 5280 allows. */
const MAX_COMMON_NAME = 64;

function der(tag: number, ...parts: Buffer[]): Buffer {
  const body = Buffer.concat(parts);
  const digits: number[] = [];
  for (let rest = body.length; rest > 0; rest >>>= 8) digits.unshift(rest & 0xff);
  const length = body.length < 0x80 ? [body.length] : [0x80 | digits.length, ...digits];
  return Buffer.concat([Buffer.of(tag, ...length), body]);
}

/** A new P-256 key, and a request for a certificate with `name` as its only name. */
export function createRequest(type: keyof typeof NAME_TAGS, name: string): SigningRequest {
  const { publicKey, privateKey } = generateKeyPairSync('ec', {
    namedCurve: 'P-256',
    publicKeyEncoding: { type: 'spki', format: 'der' },
    privateKeyEncoding: { type: 'pkcs8', format: 'pem' },
  });
  const text = Buffer.from(name);
  const commonName = der(SET, der(SEQUENCE, COMMON_NAME, der(UTF8_STRING, text)));
  const hasSubject = type === 'DNS' && name.length <= MAX_COMMON_NAME;
  const names = der(OCTET_STRING, der(SEQUENCE, der(NAME_TAGS[type], text)));
  const extensions = der(SEQUENCE, der(SEQUENCE, SUBJECT_ALT_NAME, names));
  const info = der(
    SEQUENCE,
    der(INTEGER, Buffer.of(0)),
    hasSubject ? der(SEQUENCE, commonName) : der(SEQUENCE),
    publicKey,
    der(ATTRIBUTES, der(SEQUENCE, EXTENSION_REQUEST, der(SET, extensions))),
  );
  const signature = der(BIT_STRING, Buffer.of(0), sign('sha256', info, privateKey));
  const csr = der(SEQUENCE, info, der(SEQUENCE, ECDSA_WITH_SHA256), signature);
  return { key: new Secret(privateKey), csr };
}
