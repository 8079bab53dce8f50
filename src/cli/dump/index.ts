import { parseTargetName } from '../../resources/target-name';
import { listSome, quote } from '../../util/text';
import { type ConnectOptions, withClient } from '../connect';
import { seconds, type Terminal } from '../terminal';
import { fetchDump } from './fetch';
import { gather, type Gathered } from './gather';
import { Tree } from './tree';

interface DumpOptions extends ConnectOptions {
  readonly from?: URL;
}

/** Resolves with true if nothing in the dump is broken or still awaited. */
export async function runDump(
  target: string | undefined,
  options: DumpOptions,
  terminal: Terminal,
): Promise<boolean> {
  const { from, timeout, json } = options;
  const { dump, isComplete } = from
    ? await terminal.waiting(`Reading ${from.host}`, readFrom(from, target, timeout))
    : await withClient(target, options, terminal, (xds, signal) =>
        terminal.waiting('Waiting for the control plane', gather(xds, target, signal)),
      );
  const tree = new Tree(dump, target === undefined);
  if (json) terminal.json(dump);
  else tree.print(terminal);
  if (!isComplete) {
    const advice =
      dump.targets.length === 0 ? '. Some control planes list nothing: name a target' : '';
    terminal.note(`xds-mesh: not everything arrived within ${seconds(timeout)}${advice}`);
  }
  return isComplete && tree.isFine;
}

/** Another process's dump, narrowed to `target` if there is one. */
async function readFrom(
  url: URL,
  target: string | undefined,
  timeoutMs: number,
): Promise<Gathered> {
  const dump = await fetchDump(url, timeoutMs);
  if (target === undefined) return { dump, isComplete: true };
  const wanted = parseTargetName(target.replace(/^linkerd:\//, 'xds:/')).name;
  const targets = dump.targets.filter(({ name, listener }) => [name, listener].includes(wanted));
  if (targets.length > 0) return { dump: { ...dump, targets }, isComplete: true };
  const others = listSome(dump.targets, ({ name }) => quote(name)) || 'none';
  throw new Error(`the process is not using the target ${quote(wanted)}; it uses ${others}`);
}
