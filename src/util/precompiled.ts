// A CommonJS file `name.js` whose V8 bytecode is kept beside it, in `name.bytecode`.
import { readFileSync, writeFileSync } from 'node:fs';
import { Script } from 'node:vm';
import { crc32 } from 'node:zlib';

const CHECKSUM_BYTES = 4;

type ModuleBody = (module: { exports: unknown }, require: (id: string) => unknown) => void;

function compile(filename: string, source: Buffer, cachedData?: Buffer): Script {
  return new Script(`(function(module,require){${source.toString()}\n})`, { filename, cachedData });
}

/** V8 itself compares only the length of the source, and may crash on damaged bytecode. */
function checksum(source: Buffer, bytecode: Buffer): number {
  const runtime = `${process.version} ${process.versions.v8} ${process.platform} ${process.arch}`;
  return crc32(bytecode, crc32(source, crc32(runtime)));
}

/** The file's exports, or undefined if it is to be loaded by `require`. Its folder is `parent`'s. */
export function loadPrecompiled(parent: NodeJS.Module | undefined, name: string): unknown {
  // A bundler's modules have no path, and a test runner's sandbox is another realm than a script's.
  if (!parent?.path || !(Script instanceof Function)) return undefined;
  const base = parent.filename.slice(0, parent.path.length + 1) + name;
  let script: Script;
  try {
    const saved = readFileSync(`${base}.bytecode`);
    const source = readFileSync(`${base}.js`);
    const bytecode = saved.subarray(CHECKSUM_BYTES);
    if (saved.readUInt32LE() !== checksum(source, bytecode)) return undefined;
    // If V8 refuses the bytecode, as under other flags, it compiles the source.
    script = compile(`${base}.js`, source, bytecode);
  } catch {
    return undefined;
  }
  const loaded = { exports: {} };
  (script.runInThisContext() as ModuleBody)(loaded, id => parent.require(id));
  return loaded.exports;
}

/** For the build. `base` is the file's path without `.js`. */
export function precompile(base: string): void {
  const { setFlagsFromString } = require('node:v8') as typeof import('node:v8');
  // Node 22.0 and 22.1 lack it.
  if (!(crc32 as unknown)) return;
  const source = readFileSync(`${base}.js`);
  // V8 would leave each function to its first call. It records its flags as it saves, not here.
  setFlagsFromString('--no-lazy');
  const script = compile(`${base}.js`, source);
  setFlagsFromString('--lazy');
  const bytecode = script.createCachedData();
  const saved = Buffer.concat([Buffer.alloc(CHECKSUM_BYTES), bytecode]);
  saved.writeUInt32LE(checksum(source, bytecode));
  writeFileSync(`${base}.bytecode`, saved);
}
