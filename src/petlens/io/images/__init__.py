"""Images and MR series: NIfTI, FreeSurfer, DICOM and Interfile."""
