// Text from configuration that ends up in an HTTP message. No error quotes a value: it may be a
// token.
import { NOT_IN_VALUE, TOKEN } from '../../util/http-syntax';
import { quote } from '../../util/text';
import type { Validation } from '../validation';

const NOT_IN_PATH = /[^!-~\x80-\xff]/;
const NOT_IN_HOST = /[^\w.~!$&'()*+,;=:%[\]-]/;
const MAX_BYTES = 16_384;

export function token(field: string, text: string, check: Validation): string {
  if (!text) check.reject(field, 'is required');
  if (!TOKEN.test(text))
    check.reject(field, `is ${quote(text)}, which is not a valid name in HTTP`);
  return bytesOf(field, text, check);
}

/** Of a header that is only read, so it may be a pseudo-header. In lower case. */
export function headerToRead(field: string, name: string, check: Validation): string {
  token(field, name.replace(/^:(?=.)/, ''), check);
  return name.toLowerCase();
}

export function headerText(field: string, text: string, check: Validation): string {
  const bytes = bytesOf(field, text, check);
  if (NOT_IN_VALUE.test(bytes)) check.reject(field, 'has a line break or other control character');
  return bytes;
}

export function pathText(field: string, text: string, check: Validation): string {
  const bytes = bytesOf(field, text, check);
  if (NOT_IN_PATH.test(bytes)) check.reject(field, 'has a space or a control character');
  return bytes;
}

/** Undefined if it is empty. */
export function hostText(field: string, text: string, check: Validation): string | undefined {
  if (NOT_IN_HOST.test(text)) check.reject(field, 'has a character that a host cannot have');
  return bytesOf(field, text, check) || undefined;
}

/** Envoy sends UTF-8, and Node writes each character of a header as one byte. */
function bytesOf(field: string, text: string, check: Validation): string {
  const size = Buffer.byteLength(text);
  if (size > MAX_BYTES) check.reject(field, `is over the limit of ${MAX_BYTES} bytes`);
  return size === text.length ? text : Buffer.from(text).toString('latin1');
}
