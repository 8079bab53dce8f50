import { get as httpGet, type IncomingMessage } from 'node:http';
import { get as httpsGet } from 'node:https';
import type { XdsDump } from '../../inspect/dump';
import { messageOf } from '../../util/errors';
import { MIB } from '../../util/text-file';
import { seconds } from '../words';
import { faultOfDump } from './shape';

const MAX_DUMP_BYTES = 256 * MIB;
const ADVICE = 'give the URL at which createAdminHandler is mounted';

/** Follows no redirect, so a user name and password in the URL go to that host alone. */
export async function fetchDump(url: URL, timeoutMs: number): Promise<XdsDump> {
  const signal = AbortSignal.timeout(timeoutMs);
  try {
    return parse(await read(await request(url, signal)));
  } catch (error) {
    const problem = signal.aborted
      ? `no whole reply came within ${seconds(timeoutMs)}`
      : // A host with several addresses fails with a code and no message.
        messageOf(error) || (error as NodeJS.ErrnoException).code;
    throw new Error(`cannot read ${url.origin}${url.pathname}: ${problem}`);
  }
}

function request(url: URL, signal: AbortSignal): Promise<IncomingMessage> {
  const get = url.protocol === 'https:' ? httpsGet : httpGet;
  const options = { signal, agent: false, headers: { accept: 'application/json' } };
  return new Promise((resolve, reject) => get(url, options, resolve).on('error', reject));
}

async function read(response: IncomingMessage): Promise<string> {
  const tooLarge = new Error(`the reply is above the limit of ${MAX_DUMP_BYTES / MIB} MiB`);
  try {
    const { statusCode, headers } = response;
    if (statusCode === 401 || statusCode === 403)
      throw new Error(`the reply is HTTP ${statusCode}; check the URL's user name and password`);
    if (statusCode !== 200) throw new Error(`the reply is HTTP ${statusCode}; ${ADVICE}`);
    if (Number(headers['content-length']) > MAX_DUMP_BYTES) throw tooLarge;
    const chunks: Buffer[] = [];
    let size = 0;
    for await (const chunk of response as AsyncIterable<Buffer>) {
      if ((size += chunk.length) > MAX_DUMP_BYTES) throw tooLarge;
      chunks.push(chunk);
    }
    return new TextDecoder().decode(Buffer.concat(chunks));
  } finally {
    response.destroy();
  }
}

function parse(text: string): XdsDump {
  let json: unknown;
  try {
    json = JSON.parse(text);
  } catch {
    // The parser's message would quote the reply, which could be anything.
    throw new Error(`the reply is not JSON; ${ADVICE}`);
  }
  const fault = faultOfDump(json);
  if (fault) throw new Error(`the reply is not an xds-mesh dump (${fault}); ${ADVICE}`);
  return json as XdsDump;
}
