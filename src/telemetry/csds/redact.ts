// Takes keys and tokens out of a resource's bytes. Text is kept only where the schema says what it
// is, so that a field or an extension that we do not know can give nothing away.
import { type Field, Type, Writer } from 'protobufjs/light';
import { isPublicHeader, namesCredential, REDACTED, scrub } from '../../routing/describe';
import { typeOf } from '../../wire/json';
import { MAX_FIELDS, MessageReader } from '../../wire/runtime';

const MAX_DEPTH = 100;
const MAX_UNKNOWN_DEPTH = 8;
const EMPTY = Buffer.alloc(0);
const MARK = Buffer.from(REDACTED);
const DOUBLE_TAG = 9;
const LENGTH_DELIMITED = 2;
const START_GROUP = 3;

/** Fields, as `Message.field`, in which all text is secret. */
const SECRET =
  /^(HeaderValue\.value|DataSource\.inlineString|CheckSettings\.contextExtensions|Constant\.stringValue|(Config|Metadata)\.value|Payload\.text|TypedStruct\.value|Entry\.value|\w+\.descriptorValue|Fragment\.stringKey|\w+\.responseBody)$/;
/** The metadata that chooses endpoints. Any other namespace could hold anything. */
const PUBLIC_METADATA = new Set(['envoy.lb', 'envoy.transport_socket_match']);
/** Text that the schema knows only by name, and that names statistics or runtime keys. */
const LABEL = /(^s|S)tat(Prefix|Name)$|^observabilityName$|^runtimeKey$/;
const CERTIFICATE = /-----BEGIN CERTIFICATE-----[\w+/=\s]*-----END CERTIFICATE-----/g;

/** One field of a protobuf message. */
interface Frame {
  readonly number: number;
  /** The whole field, with its tag. */
  readonly raw: Buffer;
  /** It is set for a string, bytes, a message or a packed list. */
  readonly body: Buffer | undefined;
}

/** Returns the same bytes if there is nothing to hide, and none for a type outside our schema. */
export function redact(typeUrl: string, bytes: Buffer): Buffer {
  return redactPacked(typeUrl, bytes, 0);
}

function redactPacked(typeUrl: string, bytes: Buffer, depth: number): Buffer {
  const type = typeOf(typeUrl);
  // A bare string or Struct is the configuration of something that we know nothing of.
  return type ? redactMessage(type, bytes, type.fullName.startsWith('.google.'), depth) : EMPTY;
}

/** If it is `secret`, so is all the text within it. */
function redactMessage(type: Type, bytes: Buffer, secret: boolean, depth: number): Buffer {
  const frames = depth < MAX_DEPTH ? framesOf(bytes) : undefined;
  if (!frames) return EMPTY;
  if (type.fullName === '.google.protobuf.Any') {
    const typeUrl = textAt(frames, 1);
    return rewrite(bytes, frames, (number, body) => {
      if (number === 1) return body;
      return number === 2 && !secret ? redactPacked(typeUrl, body, depth + 1) : EMPTY;
    });
  }
  // In these the first field is a name, and the others say what it holds.
  const guarded = /^(Header|QueryParameter)Matcher$/.test(type.name)
    ? !isPublicHeader(textAt(frames, 1))
    : type.name === 'SinglePredicate'
      ? readsSecret(frames)
      : type.name === 'CookieAttribute' && namesCredential(textAt(frames, 1));
  const hasSecretKeys = type.name === 'MatcherTree' && readsSecret(frames);
  return rewrite(bytes, frames, (number, given) => {
    const field = type.fieldsById[number];
    if (!field) return keepNumbers(given);
    const body = hasSecretKeys && field.name.endsWith('Map') ? withoutKeys(given) : given;
    const hide = secret || (guarded && number !== 1) || SECRET.test(`${type.name}.${field.name}`);
    return field.map
      ? redactEntry(field, body, hide, depth)
      : redactValue(field, body, hide, depth);
  });
}

/** Whether the input of a generic matcher is a parameter, or a header that may hold a secret. */
function readsSecret(frames: readonly Frame[]): boolean {
  const any = framesAt(framesAt(frames, 1), 2);
  return (
    /(Header|Trailer|Param)MatchInput$/.test(textAt(any, 1)) &&
    !isPublicHeader(textAt(framesAt(any, 2), 1))
  );
}

/** The keys of a MatchMap are numbered, so that its entries stay apart. */
function withoutKeys(map: Buffer): Buffer {
  let count = 0;
  const edit = (bytes: Buffer, first: (body: Buffer) => Buffer): Buffer => {
    const frames = framesOf(bytes);
    return frames ? rewrite(bytes, frames, (n, body) => (n === 1 ? first(body) : body)) : EMPTY;
  };
  return edit(map, entry => edit(entry, () => Buffer.from(`${REDACTED} ${++count}`)));
}

function redactEntry(field: Field, bytes: Buffer, secret: boolean, depth: number): Buffer {
  const frames = framesOf(bytes);
  if (!frames) return EMPTY;
  const key = textAt(frames, 1);
  const hide =
    secret ||
    (field.name === 'filterMetadata' && !PUBLIC_METADATA.has(key)) ||
    (field.parent?.name === 'Struct' && key !== 'hash_key' && namesCredential(key));
  return rewrite(bytes, frames, (number, body) => {
    if (number !== 2) return number === 1 ? body : EMPTY;
    return redactValue(field, body, hide, depth);
  });
}

function redactValue(field: Field, body: Buffer, secret: boolean, depth: number): Buffer {
  const { resolvedType: type, name, parent } = field;
  if (type instanceof Type) {
    if (!type.fullName.startsWith('.mesh.')) return redactMessage(type, body, secret, depth + 1);
    if (secret || parent?.name === 'HeaderValue' || parent?.name === 'TlsCertificate') return EMPTY;
    return LABEL.test(name) ? body : keepNumbers(body);
  }
  if (field.type !== 'string' && field.type !== 'bytes') return field.repeated ? body : EMPTY;
  if (body.length === 0) return body;
  const text = body.toString('latin1');
  if (parent?.name === 'DataSource' && isCertificates(text)) return body;
  if (secret || field.type === 'bytes') return MARK;
  const scrubbed = scrub(text);
  return scrubbed === text ? body : Buffer.from(scrub(body.toString()));
}

/** Certificates are public, but a file of them may have its key in it too. */
function isCertificates(text: string): boolean {
  return text.includes('-----') && text.replace(CERTIFICATE, '').trim() === '';
}

/** A field that the schema does not describe is kept if it is a duration, a flag or a limit. */
function keepNumbers(body: Buffer): Buffer {
  return isNumbers(body, 0) ? body : EMPTY;
}

function isNumbers(bytes: Buffer, depth: number): boolean {
  if (bytes.length === 0) return true;
  // Text can happen to be a well-formed message.
  if (depth > MAX_UNKNOWN_DEPTH || bytes.every(isText)) return false;
  if (bytes.length === 9 && bytes[0] === DOUBLE_TAG) return !bytes.subarray(1).every(isText);
  const isNumber = ({ number, raw, body }: Frame): boolean =>
    number < 32 && (body ? isNumbers(body, depth + 1) : (raw.readUInt8() & 7) === 0);
  return framesOf(bytes)?.every(isNumber) ?? false;
}

function isText(byte: number): boolean {
  return byte >= 0x20 || byte === 0x09 || byte === 0x0a || byte === 0x0d;
}

function rewrite(
  bytes: Buffer,
  frames: readonly Frame[],
  edit: (number: number, body: Buffer) => Buffer,
): Buffer {
  const parts = frames.map(({ number, raw, body }) => {
    const edited = body?.length ? edit(number, body) : body;
    if (!edited || edited === body) return raw;
    const tag = number * 8 + LENGTH_DELIMITED;
    return Writer.create().uint32(tag).bytes(edited).finish();
  });
  return parts.every((part, index) => part === frames[index]?.raw) ? bytes : Buffer.concat(parts);
}

/** Returns undefined if the bytes are not a message, or hold a group, which proto3 never has. */
function framesOf(bytes: Buffer): Frame[] | undefined {
  const reader = new MessageReader(bytes);
  const frames: Frame[] = [];
  try {
    while (reader.pos < reader.len) {
      const start = reader.pos;
      const tag = reader.tag();
      if (tag < 8 || (tag & 7) === START_GROUP || frames.length >= MAX_FIELDS) return undefined;
      let body: Buffer | undefined;
      if ((tag & 7) === LENGTH_DELIMITED) {
        const length = reader.size();
        body = bytes.subarray(reader.pos, reader.skip(length).pos);
      } else {
        reader.skipType(tag & 7);
      }
      frames.push({ number: tag >>> 3, raw: bytes.subarray(start, reader.pos), body });
    }
  } catch {
    return undefined;
  }
  return frames;
}

/** If a message comes twice, the two are merged. */
function framesAt(frames: readonly Frame[], number: number): Frame[] {
  return frames.flatMap(frame => (frame.number === number && framesOf(frame.body ?? EMPTY)) || []);
}

/** If a field comes twice, the last counts. */
function textAt(frames: readonly Frame[], number: number): string {
  return frames.findLast(frame => frame.number === number)?.body?.toString() ?? '';
}
