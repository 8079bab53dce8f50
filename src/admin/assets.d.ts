// scripts/build.js makes this module from the files in browser/.
export const script: string;
export const style: string;
